"""Times each method on one request, beside a plain answer to the same request.

The baselines are the classes in `uqkernels.baselines`, as `run` and `serve` call them. Each is timed in its fastest
fair form: only what its `needs` ask for is recorded, and if that is nothing, a GPU runs it under stock `sdpa`. If the
model is fused, it is fused for every method but the authors' three passes.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from uqkernels.api import generating as api
from uqkernels.baselines import Batch, Method, catalogue
from uqkernels.baselines.three_passes import three_passes
from uqkernels.evaluation.speed import timing
from uqkernels.evaluation.speed.requests import Requests
from uqkernels.hf.backend import NAME
from uqkernels.hf.models.anatomy import examine
from uqkernels.scoring import formula
from uqkernels.scoring.batches.method import checked_scores, load_methods, needs_of
from uqkernels.scoring.config import VAUQConfig, resolve

# What is timed by default, with the titles that the docs give them.
METHODS = {
    "exact": "VAUQ, exact replay",
    "cached": "VAUQ, cached replay",
    "three_passes": "VAUQ, the authors' three passes",
    "vl_uncertainty": "VL-Uncertainty",
    "semantic_entropy": "Semantic Entropy",
    "eigenscore": "EigenScore",
    "svar": "SVAR",
    "perplexity": "Perplexity",
}
# Sampling methods use a few seeds after a question's. Were a sample drawn twice, the entailment model's cache would
# answer for it.
_SEEDS_A_ROUND = 16


class _Trial:
    """One request, answered with exactly `tokens` tokens and scored by one method. `seconds` has each phase's time."""

    def __init__(
        self, requests: Requests, config: VAUQConfig, tokens: int, seed: int, method: Method | None = None
    ) -> None:
        self.model, self.seconds = requests.loaded.model, dict[str, float]()
        needs = [] if method is None else [needs_of(method)]
        questions = [requests.question(seed)]
        self.batch = Batch(requests.loaded, questions, config, (), tokens, min_new_tokens=tokens, needs=needs)
        self.batch.encoded = self.batch.inputs()  # the request's own preprocessing is no method's cost

    @contextlib.contextmanager
    def _phase(self, name: str, attention: str | None = None) -> Iterator[None]:
        if attention is not None:
            self.model.set_attn_implementation(attention)
        start = timing.now()
        with torch.no_grad():
            yield
        self.seconds[name] = timing.now() - start

    def answer(self) -> None:
        with self._phase("answer", NAME):  # Every method gets the decode loop.
            self.batch.generate()

    def vauq(self, replay: Literal["exact", "cached"]) -> float:
        batch = self.batch
        config, options = replace(batch.config, replay=replay), {"do_sample": False, "num_beams": 1}
        with self._phase("answer", NAME):
            score = api.start_scoring(
                self.model, batch.inputs(), config, None, None, False, options | batch.length_options
            )
        with self._phase("scoring"):
            return score()[0].vauq

    def three_passes(self) -> float:
        self.answer()
        batch, config = self.batch, self.batch.config
        assert config.layers is not None and config.mask_ratio is not None
        with self._phase("scoring", "eager"):
            found = three_passes(self.model, batch.inputs(), batch.token_ids[0], config.layers, config.mask_ratio)
        return formula.vauq(*found[:2], config.alpha)

    def baseline(self, method: Method) -> float | None:
        self.answer()
        with self._phase("scoring"):
            (score,) = checked_scores(method, self.batch)
        if (helping := self.batch.helper_seconds) is not None:
            self.seconds.update(helpers=helping, scoring=self.seconds["scoring"] - helping)
        return score


_NOT_BASELINES: dict[str, Callable[[_Trial], float | None]] = {
    "exact": functools.partial(_Trial.vauq, replay="exact"),
    "cached": functools.partial(_Trial.vauq, replay="cached"),
    "three_passes": _Trial.three_passes,
    "plain": _Trial.answer,
}


def choose(names: Iterable[str], options: Mapping[str, Any] | None = None) -> dict[str, Method | None]:
    """What `measure` takes for `names`: each baseline by its name, and None for each of VAUQ's three forms."""
    chosen: dict[str, Method | None] = {}
    for name in (name for entry in names for name in entry.split(",")):
        if name in _NOT_BASELINES:
            chosen[name] = None
        else:
            chosen |= {method.name: method for method in catalogue.select([name], options, list(_NOT_BASELINES))}
    return chosen


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "p95": float(np.percentile(values, 95))}


def measure(
    requests: Requests,
    methods: Mapping[str, Method | None],
    config: VAUQConfig | None = None,
    tokens: int = 32,
    rounds: int = 5,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> dict[str, Any]:
    """Each method's seconds, peak memory and scores.

    In a round, every method answers the same request, and the order is reversed from one round to the next. A first
    round warms up and measures memory. `added` is a method's time minus that of the same round's plain answer, so it
    includes the cost of recording. `round_seconds`, `round_phases` and `scores` have an entry for each timed round.
    """
    model, methods = requests.loaded.model, {"plain": None, **methods}
    (anatomy := examine(model)).require_no_encoder("timing the methods")
    config, names = resolve(anatomy, config)[0], list(methods)
    load_methods([method for method in methods.values() if method is not None], model.device)
    memory: dict[str, int | None] = {}
    phases: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    scores: dict[str, list[float | None]] = {name: [] for name in names}
    turns = [(turn, name) for turn in range(rounds + 1) for name in (names[::-1] if turn % 2 else names)]
    try:
        for turn, name in track(turns):
            method = methods[name]
            trial = _Trial(requests, config, tokens, turn * _SEEDS_A_ROUND, method)
            run = _NOT_BASELINES[name] if method is None else functools.partial(_Trial.baseline, method=method)
            if turn == 0:
                memory[name] = timing.peak_bytes(functools.partial(run, trial), model.device)
            else:
                scores[name].append(run(trial))
                phases[name].append(trial.seconds)
    finally:
        model.set_attn_implementation(NAME)

    totals = {name: [sum(seconds.values()) for seconds in own] for name, own in phases.items()}
    results = {
        name: {
            "total": _spread(totals[name]),
            "added": _spread([own - plain for own, plain in zip(totals[name], totals["plain"], strict=True)]),
            **{phase: _spread([seconds.get(phase, 0.0) for seconds in phases[name]]) for phase in phases[name][0]},
            "peak_bytes": memory[name],
            "round_seconds": totals[name],
            "round_phases": phases[name],
            "scores": scores[name],
        }
        for name in names
    }
    settings = {"prompt_tokens": trial.batch.inputs()["input_ids"].shape[1], "answer_tokens": tokens, "rounds": rounds}
    place = {"device": str(model.device), "dtype": str(model.dtype).removeprefix("torch.")}
    return {"machine": timing.machine(), **place, **settings, "config": config.to_json(), "methods": results}
