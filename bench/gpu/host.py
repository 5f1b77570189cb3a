"""The host's time for a decode step, observed and under `sdpa`, on the mock driver. It needs no GPU.

    python -m bench.gpu.host [--rounds 15] [--save]

A small model on a fast GPU is limited by how quickly Python can launch its kernels, and this measures that. The model
has LLaVA-1.5-7B's 32 layers at a width of 32, so its CPU kernels do next to no arithmetic and stand in for launches.
PyTorch's CPU attention stands in for flash attention on both sides. Our Triton kernels are compiled for an H100 and
go through Triton's real launcher, and do not run. Nothing here says how long a GPU would take.
"""

import argparse
import contextlib
import gc
import itertools
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, LlavaConfig

import uqkernels as uq
from bench.timing import save

_STEPS, _VOCABULARY, _IMAGE = 32, 2048, 2047  # With fewer logits, `token_stats` would need one launch and not two.


def _narrow_llava(attention: str, dtype: torch.dtype) -> Any:
    width = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlavaConfig(
        text_config={**width, "model_type": "llama", "num_hidden_layers": 32, "vocab_size": _VOCABULARY},
        vision_config={**width, "model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 64},
        image_token_index=_IMAGE,
    )
    return AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def _steps_in_turn(contestants: dict[str, tuple[Any, bool]], steps: int) -> dict[str, list[float]]:
    """Each contestant's processor time from one token of `generate` to the next. It is a model, observed or not.

    Each has a thread, and they take turns at every token, so that a change in the machine's speed reaches all alike.
    """
    ids = torch.tensor([[5, *[_IMAGE] * 4, 6, 7]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": torch.zeros(1, 3, 64, 64)}
    turns = [threading.Semaphore(place == 0) for place in range(len(contestants))]

    def generate(place: int, model: Any, observed: bool) -> list[float]:
        stamps, mine, following = [], turns[place], turns[(place + 1) % len(turns)]

        def take_turns(_: Tensor, scores: Tensor) -> Tensor:
            stamps.append(time.thread_time())
            following.release()
            mine.acquire()
            return scores

        torch.set_flush_denormal(True)  # Our kernels' outputs are whatever their memory held.
        mine.acquire()
        try:
            with uq.observe(model) if observed else contextlib.nullcontext():
                model.generate(**inputs, max_new_tokens=steps + 1, eos_token_id=None, logits_processor=[take_turns])
        finally:
            following.release(steps + 2)  # After a failure too, so that the others end.
        return [later - earlier for earlier, later in itertools.pairwise(stamps)]

    with ThreadPoolExecutor(len(contestants)) as pool:
        runs = [pool.submit(generate, place, *setting) for place, setting in enumerate(contestants.values())]
        return {name: run.result() for name, run in zip(contestants, runs, strict=True)}


def measure(dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    settings = {"sdpa": ("sdpa", False), "observed": ("uqkernels", True), "unobserved": ("uqkernels", False)}
    times: dict[str, list[float]] = {name: [] for name in settings}
    for number in range(-1, rounds):  # The first compiles the kernels, and is not counted.
        # New models and another order each time, since a model's place in memory changes its speed a little.
        order = [*settings][number % 3 :] + [*settings][: number % 3]
        contestants = {name: (_narrow_llava(settings[name][0], dtype), settings[name][1]) for name in order}
        gc.collect()
        gc.freeze()  # or a collection would charge one contestant for walking all the models
        for name, steps in _steps_in_turn(contestants, _STEPS).items():
            # The mean, since some of an observation's work is done once in many steps.
            times[name] += [statistics.fmean(steps)] if number >= 0 else []
    result: dict[str, Any] = {"seconds": {name: statistics.fmean(own) for name, own in times.items()}}
    for name in ("observed", "unobserved"):
        by_round = [ours / stock for ours, stock in zip(times[name], times["sdpa"], strict=True)]
        result[f"{name}_over_sdpa"] = _median_with_interval(by_round)
    return result


def _median_with_interval(values: list[float]) -> dict[str, float]:
    """The 95% interval is between two order statistics, so it assumes nothing about the noise."""
    ordered, rank = sorted(values), max(0, int(len(values) / 2 - 0.98 * len(values) ** 0.5) - 1)
    return {"median": statistics.median(ordered), "low": ordered[rank], "high": ordered[-1 - rank]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.host", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--save", action="store_true", help="write bench/results/gpu_host.json")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from bench.gpu.mock_driver import MockDriver
    from bench.gpu.stand_ins import cpu_as_gpu

    MockDriver()
    torch.set_num_threads(1)
    with cpu_as_gpu():
        figures = {name: measure(getattr(torch, name), args.rounds) for name in ("bfloat16", "float32")}
    for name, result in figures.items():
        print(name, result)
    if args.save:
        save("gpu_host", {"triton": metadata.version("triton"), "rounds": args.rounds, **figures})


if __name__ == "__main__":
    main()
