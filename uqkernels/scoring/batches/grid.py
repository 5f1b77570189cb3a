"""Scores a batch with VAUQ under each of a run's settings, so that `fit` can choose among them without the model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from uqkernels import ops
from uqkernels.engine.trace import Trace
from uqkernels.errors import UnsupportedError
from uqkernels.files import arrays
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.scoring import formula
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.config import VAUQConfig, resolve
from uqkernels.scoring.plan import layer_mass, probe_features


class Recorded(NamedTuple):
    """All that the model's pass over one answer puts in its row. It is plain data."""

    scores: dict[str, float]  # all are higher when it is more likely wrong
    seconds: dict[str, float]  # what each of those scores cost
    masked_entropy: list[float]  # under each setting
    features: dict[str, list[str]]  # for each replay mode, the two inputs of the probe that `fit` trains, packed
    in_core: list[bool]  # for each image token
    layers: list[int]
    layer_attention: str | None  # packed [layers, image tokens]: the attention that a head pays for a token


def settings_grid(
    anatomy: Anatomy, layers: Sequence[range], ratios: Sequence[float], replays: Sequence[Any], alpha: float | None
) -> list[VAUQConfig]:
    """Each combination of the values, once. Where none is given, the model's preset supplies it."""
    grid = (
        resolve(anatomy, VAUQConfig(own, ratio, alpha, replay))[0]
        for replay in replays or ["exact"]
        for own in layers or [None]  # type: ignore[list-item]
        for ratio in ratios or [None]  # type: ignore[list-item]
    )
    return list(dict.fromkeys(grid))


def probe_layer(depth: int) -> int:
    """The probe reads the hidden state after this many layers."""
    return round(0.6 * depth)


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


def _layer_attention(batch: Batch, index: int) -> str:
    mass = batch.sums().mass[index].mean(1)[:, batch.trace.prompt.is_image[index]]
    return arrays.pack(mass.cpu().numpy() / len(batch.token_ids[index]))


def score_grid(
    batch: Batch, grid: Sequence[VAUQConfig], score: Callable[[Trace], list[Answer]], by_layer: Sequence[bool]
) -> tuple[list[Answer], list[Recorded]]:
    """The first setting gives `vauq`. The same setting in the other replay mode gives, for example, `vauq_cached`.

    `score` scores a trace under the first setting, with any claims and calibration. `by_layer` says which answers
    need their `layer_attention`.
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
    trace, recorded = batch.trace, []
    features = {
        replay: [x.cpu().numpy() for x in probe_features(trace, probe_layer(batch.anatomy.depth), replay == "exact")]
        for replay in dict.fromkeys(config.replay for config in grid)
    }
    for index, answer in enumerate(answers):
        core, is_image = set(answer.core), trace.prompt.is_image[index, trace.prompt.present[index]]
        recorded.append(
            Recorded(
                scores[index], seconds, [values[index] for values in masked],
                {name: [arrays.pack(x[index]) for x in two] for name, two in features.items()},
                [position in core for position in is_image.nonzero()[:, 0].tolist()],
                list(trace.spec.layers), _layer_attention(batch, index) if by_layer[index] else None,
            )
        )  # fmt: skip
    return answers, recorded
