"""Fits the doubt of claims or fields to their labels, and measures it by nested cross-validation.

Each kind of claim gets a logistic regression. The simplest one only rescales the default rule. The others add every
signal, and for fields an offset for each name. Cross-validation within the training images chooses among them.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from uqkernels.errors import InputError
from uqkernels.evaluation.analysis import abstention, compare, cut_offs, fitting, metrics
from uqkernels.evaluation.analysis.labelled import Labelled
from uqkernels.scoring.calibration import Calibration, FittedRule, fitted_settings
from uqkernels.scoring.claims.doubt import DEFAULT, Rule
from uqkernels.scoring.config import VAUQConfig

# How far the other signals may move from the default rule. It multiplies their standardised values.
_FREEDOMS = (0.0, 0.1, 0.3, 1.0)
_DEFAULT_FREEDOM = 10.0
_MIN_CLAIMS, _MIN_IMAGES = 50, 10  # of one kind; the images count for right and for wrong claims apart
_FEWEST_OF_A_NAME = 10


@dataclass(frozen=True)
class Claims:
    """Arrays over n labelled claims. `signals` has a dict for each, and `names` is empty but for fields."""

    wrong: np.ndarray
    groups: np.ndarray
    kinds: np.ndarray
    names: np.ndarray
    signals: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "Claims":
        return Claims(*(x[index] for x in vars(self).values()))

    def column(self, signal: str) -> np.ndarray:
        return np.array([own[signal] for own in self.signals], dtype=float)

    def odds(self, rule: Rule) -> np.ndarray:
        offsets = rule.offsets if isinstance(rule, FittedRule) else {}
        terms = (weight * self.column(signal) for signal, weight in rule.weights.items())
        return sum(terms, rule.bias + np.array([offsets.get(name, 0.0) for name in self.names]))

    def doubts(self, rules: dict[str, FittedRule]) -> np.ndarray:
        odds = np.empty(len(self.wrong))
        for kind in set(self.kinds):
            odds[self.kinds == kind] = self[self.kinds == kind].odds(rules[kind])
        return special.expit(odds)


def _regression(data: Claims, freedom: float) -> FittedRule:
    """For claims of one kind, which all have the same signals. The default rule's weights are folded into its own."""
    if len(set(data.wrong)) == 1:
        return FittedRule({}, float(special.logit((data.wrong.sum() + 1) / (len(data.wrong) + 2))))
    default = next((rule for rule in DEFAULT.rules[data.kinds[0]] if rule.fits(data.signals[0])), Rule({}, 0.0))
    signals = sorted(data.signals[0]) if freedom else []
    names = sorted(x for x, count in Counter(data.names).items() if freedom and x and count >= _FEWEST_OF_A_NAME)
    features = np.column_stack([data.odds(default), *map(data.column, signals), *(data.names == x for x in names)])
    mean, spread = features.mean(0), features.std(0)
    freedoms = np.array([_DEFAULT_FREEDOM, *[freedom] * (features.shape[1] - 1)])
    scale = np.divide(freedoms, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    regression = LogisticRegression(max_iter=1000).fit((features - mean) * scale, data.wrong)
    slope, *others = fitted = (regression.coef_[0] * scale).tolist()
    weights = dict(zip(signals, others, strict=False))
    for signal, weight in default.weights.items():
        weights[signal] = weights.get(signal, 0.0) + slope * weight
    bias = float(regression.intercept_[0] - mean @ fitted) + slope * default.bias
    # A name that was not seen gets the average offset.
    offsets = np.array(others[len(signals) :])
    average = float(offsets @ mean[1 + len(signals) :])
    return FittedRule(weights, bias + average, offsets=dict(zip(names, (offsets - average).tolist(), strict=True)))


def _chosen(data: Claims, seed: int, every_signal: bool) -> FittedRule:
    """The regression with the least cross-validated log loss."""
    if not every_signal or len(set(data.groups)) < metrics.FOLDS:
        return _regression(data, 0.0)
    odds = np.empty((len(_FREEDOMS), len(data.wrong)))
    for inside, outside in metrics.folds(data.groups, seed):
        odds[:, outside] = [data[outside].odds(_regression(data[inside], freedom)) for freedom in _FREEDOMS]
    losses = [log_loss(data.wrong, special.expit(own), labels=[False, True]) for own in odds]
    return _regression(data, _FREEDOMS[int(np.argmin(losses))])


def train(data: Claims, kinds: list[str], seed: int = 0, every_signal: bool = True) -> dict[str, FittedRule]:
    return {kind: _chosen(data[data.kinds == kind], seed, every_signal) for kind in kinds}


def out_of_fold(data: Claims, splits: list[metrics.Split], seed: int = 0, every_signal: bool = True) -> np.ndarray:
    """Each claim's doubt under the rules that were fitted without its fold."""
    doubts, kinds = np.empty(len(data.wrong)), sorted(set(data.kinds))
    for inside, outside in splits:
        doubts[outside] = data[outside].doubts(train(data[inside], kinds, seed, every_signal))
    return doubts


def _shortfall(data: Claims, unit: str = "claim") -> str | None:
    return metrics.shortfall(data.wrong, data.groups, _MIN_CLAIMS, _MIN_IMAGES, unit)


def _gather(labelled: Labelled) -> tuple[Claims, np.ndarray]:
    """The claims that can be fitted, and which rows they are. Counts the others in `labelled.left_out`.

    A rule needs the same signals of every claim, so of each kind only the commonest set of signals is fitted.
    """
    signals = np.array([row["signals"] for row in labelled.rows], dtype=object)
    kinds, names = (np.array([row["columns"][x] for row in labelled.rows], dtype=object) for x in ("claim", "field"))
    data, usable = Claims(labelled.wrong, labelled.groups, kinds, names, signals), np.zeros(len(kinds), dtype=bool)
    notes = []
    for kind in sorted(set(kinds) & DEFAULT.rules.keys()):
        ((commonest, _),) = Counter(frozenset(own) for own in signals[kinds == kind]).most_common(1)
        own = (kinds == kind) & np.array([one.keys() == commonest for one in signals])
        if note := _shortfall(data[own], "field" if kind == "field" else "claim"):
            notes.append(f"{note} (of the kind {kind!r})")
        else:
            usable |= own
    if not usable.any():
        raise InputError(f"cannot fit with {'; '.join(notes) or 'no labelled items'}")
    if not usable.all():
        labelled.left_out["of a kind with too few labels"] += int((~usable).sum())
    return data[usable], usable


def _proven(
    data: Claims, max_error: float, confidence: float, seed: int, every_signal: bool
) -> tuple[dict[str, FittedRule], float, dict[str, Any]] | None:
    """Rules from some images, and a cut-off that passed its test on the rest. None if none passes."""
    held, kinds = fitting.held_out(data.groups, seed), sorted(set(data.kinds))
    learning, test = data[~held], data[held][abstention.one_per_image(data.groups[held], seed)]
    if any(_shortfall(learning[learning.kinds == kind]) for kind in kinds):
        return None
    rules = train(learning, kinds, seed, every_signal)
    own = out_of_fold(learning, metrics.folds(learning.groups, seed), seed, every_signal)
    found = abstention.tested(own, learning.wrong, test.doubts(rules), test.wrong, max_error, confidence)
    return found and (rules, found[0], {"trained_on": len(own), "threshold_test": found[1]})


def fit(
    labelled: Labelled, max_error: float = 0.1, confidence: float = 0.9, seed: int = 0, every_signal: bool = True
) -> Calibration:
    """What `uqkernels fit --unit claim` and `--unit field` do. docs/calibration.md describes the options."""
    data, rows = _gather(labelled)
    try:
        (replay, start, stop, ratio), alpha = labelled.settings["grid"][0], labelled.settings["alpha"]
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError("the results lack the settings that `uqkernels run` records for a fit") from None
    doubts = out_of_fold(data, metrics.folds(data.groups, seed), seed, every_signal)
    baseline = labelled.scores(labelled.baseline)[rows]
    scores = {"fitted": doubts, "doubt": labelled.scores("doubt")[rows], labelled.baseline: baseline}
    suggested = cut_offs.suggest(data.wrong, doubts, data.groups, max_error)
    # With no cut-off to suggest, a claim is kept only if its own chance of being wrong is within the limit.
    rules, cut_off, how = _proven(data, max_error, confidence, seed, every_signal) or (
        train(data, sorted(set(data.kinds)), seed, every_signal),
        max_error if suggested is None else suggested["cut_off"],
        {"trained_on": len(doubts), "suggested": suggested},
    )
    measured = {
        "items": len(doubts),
        "wrong": int(data.wrong.sum()),
        "images": len(set(data.groups)),
        "out_of_fold": {
            name: compare.ranking(data.wrong, own, baseline, data.groups, labelled.baseline)
            for name, own in scores.items()
        },
        "calibration_error": metrics.calibration_error(data.wrong, doubts),
        "calibration_floor": metrics.calibration_floor(doubts, seed),
        "cut_offs": cut_offs.spread(data.wrong, doubts, data.groups),
        "cut_off": cut_off,
        "seed": seed,
    }
    return Calibration(
        VAUQConfig(range(start, stop), ratio, alpha, replay),
        fitted_settings(labelled.settings),
        weights=(),
        bias=0.0,
        max_error=max_error,
        confidence=confidence,
        measured=fitting.rounded(measured | how),
        unit=labelled.unit,
        # A claim at the cut-off itself is kept, and a rule doubts from its threshold on.
        rules={kind: replace(rule, threshold=math.nextafter(cut_off, 2)) for kind, rule in rules.items()},
    )
