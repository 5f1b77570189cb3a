"""The same work under this checkout and under another, such as the last release, taking turns.

    python -m bench.against_release OTHER_CHECKOUT

The other checkout must have its C++ extension built in place. Each side is a process of its own that uses only
public names, on LLaVA-1.5 with random weights at a quarter of its width and depth. Their results must agree.
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROUNDS = 5
EIGHT_LENGTHS = (2, 4, 8, 16, 32, 64, 96, 128)
WORK = ("exact", "cached", "eight_cached", "generation", "given_answer", "given_captions", "beams")


class Side:
    """Each method returns the seconds that count, and a few numbers by which the two sides are compared."""

    def __init__(self) -> None:
        import torch
        import transformers

        import uqkernels

        self.torch, self.uq = torch, uqkernels
        text = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 2752, "num_attention_heads": 8}
        tower = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
        config = transformers.LlavaConfig(
            text_config={"model_type": "llama", "vocab_size": 32064, **text},
            vision_config={"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, **tower},
        )
        torch.manual_seed(0)
        self.model = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation="uqkernels"
        ).eval()
        self.model.generation_config.update(eos_token_id=None, pad_token_id=0, suppress_tokens=[32000])
        text_ids = torch.randint(3, 32000, (8, 29))
        ids = torch.cat([text_ids[:, :5], torch.full((8, 576), 32000), text_ids[:, 5:]], dim=1)
        self.inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "pixel_values": torch.randn(8, 3, 336, 336),
        }
        self.first = {name: x[:1] for name, x in self.inputs.items()}
        self._observed: dict[tuple[str, tuple[int, ...]], Any] = {}

    def _observe(self, replay: str, lengths: tuple[int, ...]) -> tuple[Any, Any]:
        inputs = {name: x[: len(lengths)] for name, x in self.inputs.items()}
        stop = [lambda ids, scores, **_: ids.shape[1] - 605 >= ids.new_tensor(lengths)]
        with self.uq.observe(self.model, self.uq.VAUQConfig(range(2, 7), 0.6, 0.6, replay)) as run:
            return run, self.model.generate(**inputs, max_new_tokens=max(lengths), stopping_criteria=stop)

    def _scoring(self, replay: str, lengths: tuple[int, ...]) -> tuple[float, list[float]]:
        """Generates once. `answers` uses an observation up, so each round scores a shallow copy of it."""
        if (replay, lengths) not in self._observed:
            self._observed[replay, lengths] = self._observe(replay, lengths)
        run, output = self._observed[replay, lengths]
        return _timed(lambda: [answer.masked_entropy for answer in copy.copy(run).answers(output)])

    def exact(self) -> tuple[float, list[float]]:
        return self._scoring("exact", (32,))

    def cached(self) -> tuple[float, list[float]]:
        return self._scoring("cached", (32,))

    def eight_cached(self) -> tuple[float, list[float]]:
        return self._scoring("cached", EIGHT_LENGTHS)

    def generation(self) -> tuple[float, list[float]]:
        return _timed(lambda: self._observe("cached", (32,))[1][0, -4:].tolist())

    def given_answer(self) -> tuple[float, list[float]]:
        config = self.uq.VAUQConfig(range(2, 7), 0.6, 0.6, "cached")
        return _timed(lambda: [self.uq.score(self.model, self.first, [list(range(5, 37))], config)[0].vauq])

    def given_captions(self) -> tuple[float, list[float]]:
        captions = [[list(range(5, 5 + length)) for length in range(6, 22, 2)]]
        return _timed(lambda: [one.score for one in self.uq.token_confidence(self.model, self.first, captions)[0]])

    def beams(self) -> tuple[float, list[float]]:
        class Letters:
            def decode(self, ids: list[int], **_: Any) -> str:
                return "a" * len(ids)

        return _timed(
            lambda: [self.uq.caption(self.model, self.first, tokenizer=Letters(), max_new_tokens=10)[0].beams[0].score]
        )


def _timed(work: Callable[[], list[float]]) -> tuple[float, list[float]]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def serve() -> None:
    side = Side()
    for name in sys.stdin:
        print(json.dumps(getattr(side, name.strip())()), flush=True)


def compare(other: Path) -> None:
    from bench import timing

    def ask(process: Any, name: str) -> tuple[float, list[float]]:
        print(name, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    figures = {}
    with contextlib.ExitStack() as stack:
        sides = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__], env={**os.environ, "PYTHONPATH": str(root.resolve())},
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
                )
            )
            for name, root in (("ours", Path(__file__).parents[1]), ("other", other))
        }  # fmt: skip
        for work in WORK:
            ours, theirs = (ask(process, work)[1] for process in sides.values())  # this warms both up
            if any(abs(a - b) > 1e-3 for a, b in zip(ours, theirs, strict=True)):
                raise SystemExit(f"{work} gives {ours} here and {theirs} there")
            race = timing.Race({name: lambda one=one, work=work: ask(one, work)[0] for name, one in sides.items()})
            for _ in range(ROUNDS):
                race.round()
            figures[work] = race.times
            ratios = [b / a for a, b in zip(*race.times.values(), strict=True)]
            print(
                f"{work}: {statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})", flush=True
            )
    timing.save("against_release", {"seconds": figures})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, nargs="?", help="without it, this is one of the two sides")
    checkout = parser.parse_args().other
    compare(checkout) if checkout else serve()
