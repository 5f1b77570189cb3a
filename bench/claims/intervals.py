"""Figures in percent, each as a value and its 95% interval from resampling whole photos."""

from collections.abc import Sequence

import numpy as np

from bench.claims.data import Row
from uqkernels.evaluation.analysis import metrics

RESAMPLES = 2000


def auroc(wrong: Sequence[bool], scores: Sequence[float], images: Sequence[str], baseline: Sequence[float]) -> Row:
    """With its gain over that of `baseline`."""
    wrong, scores, images, baseline = map(np.array, (wrong, scores, images, baseline))
    own, other = (metrics.resampled_auroc(wrong, x, images) for x in (scores, baseline))
    value = metrics.auroc(wrong, scores)
    figures = {"auroc": (value, own), "gain": (value - metrics.auroc(wrong, baseline), own - other)}
    return {
        name: [round(100 * x, 1) for x in (at, *metrics.interval(spread))] for name, (at, spread) in figures.items()
    }


def _share(hits: Sequence[float], totals: Sequence[float], images: Sequence[str]) -> list[float]:
    member = np.unique(images, return_inverse=True)[1]
    above, below = np.bincount(member, hits), np.bincount(member, totals)
    draws = np.random.default_rng(0).multinomial(len(above), np.full(len(above), 1 / len(above)), RESAMPLES)
    return [round(100 * x, 1) for x in (above.sum() / below.sum(), *metrics.interval(draws @ above / (draws @ below)))]


def rate(holds: Sequence[tuple[str, bool]]) -> list[float]:
    """The share of the items that hold, each given with its photo, and then their number."""
    images, hits = zip(*holds, strict=True)
    return [*_share(hits, [1] * len(hits), images), len(hits)]
