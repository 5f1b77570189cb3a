"""The server on LLaVA-1.5-7B: how many kernels it compiles before and after it says it is ready, and a score's cost."""

import base64
import io
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import triton

import uqkernels as uq
from bench.gpu.models import Llava
from bench.gpu.processor import DESCRIPTION, llava_processor
from bench.gpu.rig import Measurements, Rig
from bench.timing import seconds
from uqkernels.files.images import drawn_shapes
from uqkernels.hf.models.loading import LoadedModel


def _ask(client: Any, words: int = 3, images: int = 1, **options: Any) -> list[dict[str, Any]]:
    """The choices for a question of so many `words`."""
    drawn_shapes().save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [*[{"type": "image_url", "image_url": {"url": url}}] * images, {"type": "text", "text": " a" * words}]
    response = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}], **options})
    choices = response.raise_for_status().json()["choices"]
    for choice in choices if options.get("uncertainty") is not False else ():
        if not math.isfinite(choice["message"]["uncertainty"]["vauq"] or math.nan):
            raise AssertionError(f"an answer has no score: {choice}")
    return choices


def _traffic(client: Any, tokens: int) -> None:
    """Batches of every size, with and without padding, prompts from a few tokens on, claims, and a given answer."""
    ask = partial(_ask, client, max_tokens=tokens)
    for count in range(1, 9):
        ask(words=9 * count, images=int(count < 3), n=count, temperature=1.0, seed=count)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda place: ask(words=3 + 13 * place, images=int(place == 1)), range(count)))
    question = [{"role": "user", "content": "Is there a cat?"}]
    ask(uncertainty={"claims": True})
    body = {"messages": question, "answer": DESCRIPTION, "uncertainty": {"claims": True}}
    client.post("/v1/score", json=body).raise_for_status()


def _serve(rig: Rig) -> dict[str, Any]:
    from fastapi.testclient import TestClient

    from uqkernels.serving.app import create_app
    from uqkernels.serving.settings import Settings

    app, tokens = (
        create_app(LoadedModel(uq.fuse(Llava(rig).model), llava_processor()), Settings({"name": "7b"}, claims=False)),
        rig.pick(32, 2),
    )
    start = time.monotonic()
    compiled: list[str] = []  # each variant that this process meets for the first time
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    with TestClient(app) as client:
        while not client.get("/ready").is_success:
            client.get("/health").raise_for_status()
            time.sleep(0.1)
        warm_up, before = time.monotonic() - start, len(compiled)
        _traffic(client, rig.pick(4, 2))
        times: dict[str, list[float]] = {"scored": [], "unscored": []}
        for number in range(rig.pick(5, 1)):
            for name in sorted(times, reverse=bool(number % 2)):
                options = {"max_tokens": tokens} | ({"uncertainty": False} if name == "unscored" else {})
                times[name].append(seconds(partial(_ask, client, 24 + number, **options)))
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        "warm_up_seconds": warm_up, "compiled_before_ready": before, "compiled_after_ready": compiled[before:],
        "met": rig.verdict(not compiled[before:]),
        "seconds": medians, "time_over_unscored": medians["scored"] / medians["unscored"],
    }  # fmt: skip


def measurements(rig: Rig) -> Measurements:
    yield "server", partial(_serve, rig)
