"""How well a score picks out the wrong answers. `wrong` is a bool array, and a higher score means wrong."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import GroupKFold

MIN_ITEMS, MIN_EACH, FOLDS = 20, 5, 5
RESAMPLES = 2000
_BINS, _RESAMPLES_AT_ONCE = 10, 100
Split = tuple[np.ndarray, np.ndarray]


def image_groups(images: Sequence[Sequence[Hashable]]) -> np.ndarray:
    """A number for each item, the same for items that share an image, directly or through others."""
    nodes: dict[Hashable, int] = {}
    edges = [(item, nodes.setdefault(key, len(images) + len(nodes))) for item, own in enumerate(images) for key in own]
    size, (starts, ends) = len(images) + len(nodes), np.array(edges, dtype=int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(edges)), (starts, ends)), shape=(size, size))
    return connected_components(graph, directed=False)[1][: len(images)]


def shortfall(
    wrong: np.ndarray, groups: np.ndarray, items: int = MIN_ITEMS, each: int = MIN_EACH, unit: str = "answer"
) -> str | None:
    """The reason why these items are too few for a figure, or None if they are enough."""
    if not len(wrong):
        return "no labelled items"
    if wrong.all() or not wrong.any():
        return f"one class only: all {len(wrong)} {unit}s are {'wrong' if wrong.all() else 'right'}"
    counts = [len(set(groups[side])) for side in (wrong, ~wrong)]
    if len(wrong) < items or min(counts) < each:
        return (
            f"too few items: {len(wrong)}, with wrong {unit}s on {counts[0]} images and right ones on {counts[1]}; "
            f"it takes {items}, and {each} images of each"
        )
    return None


def folds(groups: np.ndarray, seed: int = 0) -> list[Split]:
    """Training and test indices that keep each image on one side."""
    shuffled = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    return list(GroupKFold(FOLDS).split(groups, groups=shuffled))


def auroc(wrong: np.ndarray, scores: np.ndarray) -> float:
    return float(roc_auc_score(wrong, scores))


def aupr(wrong: np.ndarray, scores: np.ndarray) -> float:
    """The area under the precision-recall curve, as average precision. Guessing gives the share of `wrong`."""
    return float(average_precision_score(wrong, scores))


def weighted_auroc(wrong: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The AUROC [R] under each row of item `weights` [R, n], from one sort. It is NaN where a class has no weight."""
    order = scores.argsort()
    ties = np.unique(scores[order], return_index=True)[1]
    bad, good = (np.add.reduceat((weights * side)[:, order], ties, axis=1) for side in (wrong, ~wrong))
    with np.errstate(invalid="ignore"):
        return (bad * (good.cumsum(1) - good / 2)).sum(1) / (bad.sum(1) * good.sum(1))


def resamples(count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """How many times each of `count` images is drawn in each of `RESAMPLES` resamples, as a few arrays [R, count]."""
    random = np.random.default_rng(seed)
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        yield random.multinomial(count, np.full(count, 1 / count), _RESAMPLES_AT_ONCE)


def resampled_auroc(wrong: np.ndarray, scores: np.ndarray, groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """The AUROC of each bootstrap resample of whole images, as [RESAMPLES].

    The same groups and seed give the same resamples, so two methods' results can be subtracted.
    """
    member = np.unique(groups, return_inverse=True)[1]
    draws = resamples(member.max() + 1, seed)
    return np.concatenate([weighted_auroc(wrong, scores, times[:, member]) for times in draws])


def interval(resampled: np.ndarray) -> list[float]:
    return np.nanpercentile(resampled, [2.5, 97.5]).tolist()


def risk_coverage(wrong: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The error rate among the k lowest scores, for each k, averaged over the orders of ties. Its mean is the AURC."""
    _, tie, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(tie, wrong) / sizes, sizes).cumsum() / np.arange(1, len(wrong) + 1)


def _bins(risk: np.ndarray) -> np.ndarray:
    """Ten bins of equal count, or fewer where ties straddle them."""
    edges = np.quantile(risk, np.linspace(0, 1, _BINS + 1)[1:-1])
    return np.unique(np.searchsorted(edges, risk), return_inverse=True)[1]


def reliability(wrong: np.ndarray, risk: np.ndarray) -> list[list[float]]:
    """Each bin's mean risk, and its share of wrong answers."""
    bins = _bins(risk)
    return np.column_stack([np.bincount(bins, x) / np.bincount(bins) for x in (risk, wrong)]).tolist()


def calibration_error(wrong: np.ndarray, risk: np.ndarray) -> float:
    """The expected calibration error (ECE): the mean gap between a bin's risk and its share of wrong answers."""
    return float(np.abs(np.bincount(_bins(risk), wrong - risk)).sum() / len(risk))


def calibration_floor(risk: np.ndarray, seed: int = 0) -> dict[str, float]:
    """The calibration error that these risks would show by chance, were they exactly right."""
    random, bins = np.random.default_rng(seed), _bins(risk)
    errors = [np.abs(np.bincount(bins, (random.random(len(risk)) < risk) - risk)).sum() for _ in range(1000)]
    return {"mean": float(np.mean(errors) / len(risk)), "p95": float(np.percentile(errors, 95) / len(risk))}


def as_probability(wrong: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Turn a raw score into a probability, by a cross-validated logistic curve on its rank."""
    ranks, risk = stats.norm.ppf(stats.rankdata(scores) / (len(scores) + 1))[:, None], np.empty(len(scores))
    for train, test in folds(groups):
        if len(set(wrong[train])) == 1:
            risk[test] = wrong[train].mean()
        else:
            risk[test] = LogisticRegression().fit(ranks[train], wrong[train]).predict_proba(ranks[test])[:, 1]
    return risk
