"""Scores a batch with VAUQ under each of a run's settings, so that `fit` can choose among them without the model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uqkernels import ops
from uqkernels.baselines import Batch
from uqkernels.errors import UnsupportedError
from uqkernels.hf.observe.trace import Trace
from uqkernels.vauq import formula
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.config import VAUQConfig
from uqkernels.vauq.scoring import layer_mass, probe_features


class GridScores(NamedTuple):
    answers: list[Answer]  # under the first setting
    scores: list[dict[str, float]]  # each answer's, by name; all are higher when it is more likely wrong
    seconds: dict[str, float]  # what each of those scores cost, per answer
    masked_entropy: list[list[float]]  # for each setting, each answer's
    features: dict[str, list[np.ndarray]]  # for each replay mode, the two inputs of the probe that `fit` trains


def _answers(batch: Batch, config: VAUQConfig, score: Callable[[Trace], list[Answer]]) -> list[Answer]:
    batch.sums(config.replay == "exact")  # so that each method that shares the closing step is charged for it
    return score(batch.trace)


def _masked_entropy(batch: Batch, config: VAUQConfig) -> list[float]:
    assert config.layers is not None and config.mask_ratio is not None
    trace, exact = batch.trace, config.replay == "exact"
    batch.sums(exact)
    core = ops.topk_mask(layer_mass(trace, config.layers, exact), trace.prompt.is_image, config.mask_ratio)
    values = batch.masked_entropy(core, exact)
    if not values.isfinite().all():
        raise UnsupportedError("the model gave NaN or infinity; float16 may have overflowed")
    return values.tolist()


def score_grid(
    batch: Batch, grid: Sequence[VAUQConfig], state_layer: int, score: Callable[[Trace], list[Answer]]
) -> GridScores:
    """The first setting gives `vauq`. The same setting in the other replay mode gives, for example, `vauq_cached`.

    `score` scores a trace under the first setting, with any claims and calibration.
    """
    first = grid[0]
    answers, cost = batch.timed(functools.partial(_answers, config=first, score=score))
    seconds = {"entropy": 0.0, "vauq": cost, "image_information": cost}
    scores = [{"vauq": a.vauq, "entropy": a.entropy, "image_information": -a.image_information} for a in answers]
    for own, answer in zip(scores, answers, strict=True):
        if answer.doubt is not None:  # the claims shared the replay's pass, so one time stands for both
            own["doubt"], seconds["doubt"] = answer.doubt, cost
    masked = [[answer.masked_entropy for answer in answers]]
    for config in grid[1:]:
        values, cost = batch.timed(functools.partial(_masked_entropy, config=config))
        masked.append(values)
        if replace(config, replay=first.replay) == first:
            seconds[f"vauq_{config.replay}"] = seconds[f"image_information_{config.replay}"] = cost
            for own, value in zip(scores, values, strict=True):
                own[f"vauq_{config.replay}"] = formula.vauq(own["entropy"], value, config.alpha)
                own[f"image_information_{config.replay}"] = -formula.image_information(own["entropy"], value)
    features: dict[str, list[np.ndarray]] = {
        replay: [x.cpu().numpy() for x in probe_features(batch.trace, state_layer, replay == "exact")]
        for replay in dict.fromkeys(config.replay for config in grid)
    }
    return GridScores(answers, scores, seconds, masked, features)
