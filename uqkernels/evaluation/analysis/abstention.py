"""An abstention threshold with a finite-sample guarantee: Learn then Test, by fixed-sequence testing."""

import numpy as np
from scipy import stats


def p_values(risk: np.ndarray, wrong: np.ndarray, thresholds: np.ndarray, max_error: float) -> np.ndarray:
    """Each threshold's p-value, for the hypothesis that more than `max_error` of the answers it shows are wrong.

    Given how many independent answers are shown, the number of wrong ones is binomial.
    """
    shown = risk <= thresholds[:, None]
    return stats.binom.cdf((shown & wrong).sum(1), shown.sum(1), max_error)


def candidates(risk: np.ndarray, wrong: np.ndarray, max_error: float) -> np.ndarray:
    """The thresholds to test, ascending from the one likeliest to pass. The data must not be the tests' own.

    Lower thresholds are skipped: they show too few answers to prove anything, and one failure ends the sequence.
    """
    thresholds = np.unique(np.quantile(risk, np.linspace(0.02, 1, 50)))
    return thresholds[p_values(risk, wrong, thresholds, max_error).argmin() :]


def learn_then_test(
    risk: np.ndarray, wrong: np.ndarray, thresholds: np.ndarray, max_error: float, confidence: float
) -> float | None:
    """The last of `thresholds` before the first that fails its test, or None.

    The items must be independent of each other, of the model that gave `risk`, and of `thresholds`.
    """
    passed = int(np.cumprod(p_values(risk, wrong, thresholds, max_error) <= 1 - confidence).sum())
    return float(thresholds[passed - 1]) if passed else None


def tested(
    own_risk: np.ndarray,
    own_wrong: np.ndarray,
    risk: np.ndarray,
    wrong: np.ndarray,
    max_error: float,
    confidence: float,
) -> tuple[float, dict[str, int]] | None:
    """A threshold that passes on the held-out `risk` and `wrong`, and what it does there. None if none passes.

    `own_risk` and `own_wrong` are of the training items, and only decide which thresholds are tried.
    """
    found = learn_then_test(risk, wrong, candidates(own_risk, own_wrong, max_error), max_error, confidence)
    if found is None:
        return None
    shown = risk <= found
    return found, {"items": len(risk), "shown": int(shown.sum()), "wrong": int(wrong[shown].sum())}


def one_per_image(groups: np.ndarray, seed: int) -> np.ndarray:
    """Indices of a random item of each group: questions about one image are not independent."""
    order = np.random.default_rng(seed).permutation(len(groups))
    return order[np.unique(groups[order], return_index=True)[1]]
