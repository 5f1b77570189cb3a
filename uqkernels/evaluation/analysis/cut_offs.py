"""What a cut-off on a score does: the share of items that it keeps, and the share of those that is wrong.

An item is kept when its score is at most the cut-off. The others go to a person.
"""

from typing import Any

import numpy as np
from scipy import stats

from uqkernels.evaluation.analysis import metrics

_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
_FEWEST_KEPT = 5  # for a suggestion

HEADINGS = ("Cut-off", "Kept", "Wrong among those kept (95%)", "Mistakes caught")


def _error_interval(wrong: np.ndarray, kept: np.ndarray, groups: np.ndarray) -> list[float]:
    """The wider ends of two 95% intervals.

    Resampling images allows for mistakes that come together, but has no width when none was seen. The exact binomial
    interval has.
    """
    member = np.unique(groups, return_inverse=True)[1]
    counts = np.column_stack([np.bincount(member, kept & wrong), np.bincount(member, kept)])
    totals = np.concatenate([times @ counts for times in metrics.resamples(len(counts))])
    totals = totals[totals[:, 1] > 0]
    low, high = metrics.interval(totals[:, 0] / totals[:, 1])
    exact = stats.binomtest(int((kept & wrong).sum()), int(kept.sum())).proportion_ci()
    return [min(low, float(exact.low)), max(high, float(exact.high))]


def at(cut_off: float, wrong: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """The figures of one cut-off, which must keep an item. `caught` is the share of the mistakes that it holds back."""
    kept = scores <= cut_off
    return {
        "cut_off": float(cut_off),
        "items_kept": int(kept.sum()),
        "kept": float(kept.mean()),
        "wrong": float(wrong[kept].mean()),
        "wrong_interval": _error_interval(wrong, kept, groups),
        "caught": float((wrong & ~kept).sum() / max(wrong.sum(), 1)),
    }


def highest(wrong: np.ndarray, scores: np.ndarray, max_error: float, fewest: int = 1) -> float | None:
    """The highest cut-off that keeps `fewest` items or more, with at most `max_error` of them wrong."""
    values, tie, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    kept, mistakes = sizes.cumsum(), np.bincount(tie, wrong).cumsum()
    passing = values[(mistakes / kept <= max_error) & (kept >= fewest)]
    return float(passing[-1]) if len(passing) else None


def suggest(wrong: np.ndarray, scores: np.ndarray, groups: np.ndarray, max_error: float) -> dict[str, Any] | None:
    """`highest` with its figures. It is chosen on the items that it is measured on, so it proves nothing."""
    found = highest(wrong, scores, max_error, _FEWEST_KEPT)
    return None if found is None else at(found, wrong, scores, groups)


def spread(wrong: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> list[dict[str, Any]]:
    """The figures of the cut-offs that keep about a tenth of the items, a quarter, and so on up to all."""
    return [at(x, wrong, scores, groups) for x in np.unique(np.quantile(scores, _SHARES, method="inverted_cdf"))]


def _wrong(figures: dict[str, Any]) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(figures["wrong"], *figures["wrong_interval"])


def table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The cells under `HEADINGS`."""
    return [[f"{x['cut_off']:.4g}", f"{x['kept']:.1%}", _wrong(x), f"{x['caught']:.1%}"] for x in rows]


def advice(suggested: dict[str, Any] | None, max_error: float) -> str:
    if suggested is None:
        return f"No cut-off keeps {_FEWEST_KEPT} items or more with at most {100 * max_error:g}% of them wrong."
    return (
        f"Suggested for at most {100 * max_error:g}% wrong: a cut-off of {suggested['cut_off']:.4g} keeps "
        f"{suggested['kept']:.1%}, of which {_wrong(suggested)} are wrong. It was chosen on these same items, so it is "
        "no guarantee: plan for the top of that interval."
    )
