"""What the fits of answers, claims and fields share: the regression, the folds, the tested cut-off and the figures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

from uqkernels.evaluation.analysis import abstention, cut_offs, metrics

_HELD_OUT = 1 / 3  # of the images, for testing a cut-off


@dataclass(frozen=True)
class Examples:
    """Arrays over n labelled items, which can be indexed together. `groups` numbers their images."""

    wrong: np.ndarray
    groups: np.ndarray

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(*(x[index] for x in vars(self).values()))


Data = TypeVar("Data", bound=Examples)
Fitted = TypeVar("Fitted")


def regressions(
    features: np.ndarray, wrong: np.ndarray, freedoms: np.ndarray, strengths: Sequence[float] = (1.0,)
) -> Iterator[tuple[np.ndarray, float]]:
    """The weights and the bias of a logistic regression, for each of `strengths`, which is scikit-learn's C.

    Each feature is scaled to a spread of its `freedoms`, and that scale is folded into its weight.
    """
    mean, spread = features.mean(0), features.std(0)
    scale = np.divide(freedoms, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    regression = LogisticRegression(max_iter=1000, warm_start=True)
    for strength in strengths:
        if len(set(wrong)) == 1:
            yield np.zeros_like(scale), float(special.logit((wrong.sum() + 1) / (len(wrong) + 2)))
        else:
            weights = regression.set_params(C=strength).fit((features - mean) * scale, wrong).coef_[0] * scale
            yield weights, float(regression.intercept_[0] - mean @ weights)


def out_of_fold(data: Data, splits: Sequence[metrics.Split], predict: Callable[[Data, Data], Any]) -> np.ndarray:
    """[..., n]: each item's predictions by `predict(training, test)`, from the fold that did not train on it."""
    found = np.concatenate([predict(data[inside], data[outside]) for inside, outside in splits], -1)
    return found[..., np.argsort(np.concatenate([outside for _, outside in splits]))]


def with_tested_cut_off(
    data: Data,
    train: Callable[[Data], tuple[Fitted, np.ndarray] | None],
    predict: Callable[[Fitted, Data], np.ndarray],
    max_error: float,
    confidence: float,
    seed: int,
) -> tuple[Fitted, float, dict[str, Any]] | None:
    """Train on some images and test a cut-off on the rest. Returns None if no cut-off passes.

    `train` also gives its out-of-fold predictions, or None for too few items. The guarantee covers only the model that
    was tested, so the caller must keep it and not train again on all the data.
    """
    images = np.random.default_rng(seed).permutation(np.unique(data.groups))
    held = np.isin(data.groups, images[: round(_HELD_OUT * len(images))])
    if (trained := train(data[~held])) is None:
        return None
    (fitted, own), test = trained, data[held][abstention.one_per_image(data.groups[held], seed)]
    found = abstention.tested(own, data.wrong[~held], predict(fitted, test), test.wrong, max_error, confidence)
    return found and (fitted, found[0], {"trained_on": len(own), "threshold_test": found[1]})


def figures(data: Examples, predicted: np.ndarray, seed: int) -> dict[str, Any]:
    """What `Calibration.measured` holds for every kind of fit, from its out-of-fold probabilities."""
    return {
        "items": len(data.wrong),
        "wrong": int(data.wrong.sum()),
        "images": len(set(data.groups)),
        "calibration_error": metrics.calibration_error(data.wrong, predicted),
        "calibration_floor": metrics.calibration_floor(predicted, seed),
        "cut_offs": cut_offs.spread(data.wrong, predicted, data.groups),
        "seed": seed,
    }


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(x) for name, x in value.items()}
    if isinstance(value, list):
        return [rounded(x) for x in value]
    return round(value, 5) if isinstance(value, float) else value
