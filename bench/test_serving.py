"""`uqkernels serve` on the real SmolVLM-256M, with a new image in every request, beside `transformers serve`."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bench import timing
from tests.serving.servers import question, serve, transformers_serve
from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import load

PHOTO = read_image(Path(__file__).parents[1] / "examples" / "photos" / "coffee.png")
TOKENS = 32
ROUNDS = 6  # of one client, in turn with and without scoring and at `transformers serve`
REQUESTS = {4: 8, 16: 16}  # by the number of clients


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy that both servers read alike: one tile an image, and answers of exactly `TOKENS` tokens."""
    loaded, folder = load(device="cpu"), tmp_path_factory.mktemp("smolvlm")
    loaded.processor.image_processor.do_image_splitting = False
    loaded.model.generation_config.min_new_tokens = TOKENS
    loaded.processor.save_pretrained(folder)
    loaded.model.save_pretrained(folder)
    return str(folder)


def request(client, folder, number, **options):
    """The seconds to the first token, and to the end."""
    messages = question(PHOTO.crop((number % 32, number // 32, *PHOTO.size)), text="Describe this image in detail.")
    start, first = time.perf_counter(), None
    stream = client.chat.completions.create(
        model=folder, messages=messages, max_tokens=TOKENS, temperature=0, stream=True,
        stream_options={"include_usage": True}, **options,
    )  # fmt: skip
    for chunk in stream:
        if first is None and chunk.choices and chunk.choices[0].delta.content:
            first = time.perf_counter() - start
    assert chunk.usage.completion_tokens == TOKENS and chunk.usage.prompt_tokens < 128
    return first, time.perf_counter() - start


def summary(latencies, seconds):
    p50, p99 = np.percentile(latencies, [50, 99]).tolist()
    return {"requests": len(latencies), "per_second": len(latencies) / seconds, "p50": p50, "p99": p99}


def under_load(client, folder, clients, numbers):
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = [
            whole
            for _, whole in pool.map(lambda n: request(client, folder, n), itertools.islice(numbers, REQUESTS[clients]))
        ]
    return summary(latencies, time.perf_counter() - start)


def test_serving(folder):
    numbers = itertools.count()
    with (
        serve(folder, "--replay", "cached", "--no-claims") as ours,
        transformers_serve(folder, "--dtype", "float32") as theirs,
    ):
        clients = {"uqkernels": ours.client(), "transformers": theirs.client()}
        for client in clients.values():
            request(client, folder, next(numbers))
        ways = {
            "scored": (clients["uqkernels"], {}),
            "off": (clients["uqkernels"], {"extra_body": {"uncertainty": False}}),
            "transformers": (clients["transformers"], {}),
        }
        times = {way: [] for way in ways}
        for order in itertools.islice(itertools.cycle(itertools.permutations(ways)), ROUNDS):
            for way in order:
                times[way].append(request(ways[way][0], folder, next(numbers), **ways[way][1]))
        alone = {
            name: [whole for _, whole in times[way]]
            for name, way in zip(clients, ("scored", "transformers"), strict=True)
        }
        load_figures = {1: {name: summary(own, sum(own)) for name, own in alone.items()}} | {
            count: {name: under_load(client, folder, count, numbers) for name, client in clients.items()}
            for count in REQUESTS
        }
        assert ours.metric("uqkernels_scoring_failures_total") == ours.metric("uqkernels_feature_cache_hits") == 0
    overhead = {
        name: {way: statistics.median(t[i] for t in times[way]) for way in ("scored", "off")}
        for i, name in enumerate(("first_token", "whole"))
    }
    timing.save("serving", {"seconds": overhead, "load": load_figures})
