"""500 requests to a small server: scored and unscored, with clients that leave and a fault in scoring."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.vllm import engines, planted, servers

KINDS = ("scored", "streamed", "unscored", "leaves", "times out", "faulty")


def request(server, model, number, kind, **options):
    question = f"Question {number % 25}{planted.FAULT if kind == 'faulty' else ''}?"
    parts, client = [engines.photo(number % 5), question], server.client
    wanted = {} if kind == "stock" else {"uncertainty": kind != "unscored" and {"tokens": True}}
    client = client.with_options(timeout=0.02) if kind == "times out" else client
    return parts, client.chat.completions.create(
        model=model, messages=engines.messages(parts), max_tokens=2 + number % 25, temperature=0,
        extra_body={"return_token_ids": True, **wanted}, **options,
    )  # fmt: skip


def visit(server, model, number, kind):
    """The prompt, the tokens and the `uncertainty` that one client got, or None if it left."""
    try:
        parts, reply = request(server, model, number, kind, stream=kind in ("streamed", "leaves"))
    except openai.APITimeoutError:
        return None
    if kind == "leaves":  # at any point up to its last token, when it waits for its score
        with reply:
            for _ in zip(range(1 + number % 28), reply, strict=False):
                pass
        return None
    if kind == "streamed":
        choices = [chunk.choices[0] for chunk in reply]
        return parts, servers.token_ids(choices), choices[-1].delta.uncertainty
    return parts, reply.choices[0].token_ids, getattr(reply.choices[0].message, "uncertainty", None)


def test_the_engine_survives_and_generates_what_stock_vllm_does(checkpoint, stock_llava):
    model, draw = checkpoint("llava"), random.Random(0)
    kinds = draw.choices(KINDS, weights=(5, 3, 3, 3, 1, 1), k=500)
    options = ["--worker-cls", "tests.vllm.planted.Worker", "--num-gpu-blocks-override", "14", "--layers", "1:4"]
    options += ["--mask-ratio", "0.5", "--alpha", "1.2"]
    # With its cache of images, vLLM fails the next request for an image whose client left while it was being read.
    options += ["--mm-processor-cache-gb", "0"]
    with servers.serving(servers.OURS, model, *servers.SMALL, *options) as server, ThreadPoolExecutor(16) as clients:
        visits = list(clients.map(lambda own: visit(server, model, *own), enumerate(kinds)))
        deadline = time.monotonic() + 30
        while server.metric("vllm:kv_cache_usage_perc") or server.metric("vllm:num_requests_running"):
            assert time.monotonic() < deadline, "some blocks were never freed"
            time.sleep(0.2)
        assert server.healthy() and server.metric("vllm:num_preemptions_total") > 0

    stock = {number: visit(stock_llava, model, number, "stock")[1] for number in range(25)}
    expected = {}
    for number, (kind, got) in enumerate(zip(kinds, visits, strict=True)):
        if kind in ("leaves", "times out"):
            continue
        parts, tokens, found = got
        if kind == "faulty":
            assert found["vauq"] is None and found["error"] == "scoring failed with RuntimeError"
            assert tokens
            continue
        assert tokens == stock[number % 25]
        if kind == "unscored":
            assert found is None
            continue
        if number % 25 not in expected:
            expected[number % 25] = engines.expected(model, parts, tokens).vauq
        assert found["vauq"] == pytest.approx(expected[number % 25], abs=1e-4)
