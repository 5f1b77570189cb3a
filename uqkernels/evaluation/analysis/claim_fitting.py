"""Fits the doubt of claims or fields to their labels, and measures it by nested cross-validation.

Each kind of claim gets a logistic regression. The simplest one only rescales the default rule. The others add every
signal, and for fields an offset for each name. Cross-validation within the training images chooses among them.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from sklearn.metrics import log_loss

from uqkernels.errors import InputError
from uqkernels.evaluation.analysis import compare, cut_offs, fitting, metrics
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
class Claims(fitting.Examples):
    """Labelled claims. `signals` has a dict for each, and `names` is empty but for fields."""

    kinds: np.ndarray
    names: np.ndarray
    signals: np.ndarray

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
    default = next((rule for rule in DEFAULT.rules[data.kinds[0]] if rule.fits(data.signals[0])), Rule({}, 0.0))
    signals = sorted(data.signals[0]) if freedom else []
    names = sorted(x for x, count in Counter(data.names).items() if freedom and x and count >= _FEWEST_OF_A_NAME)
    features = np.column_stack([data.odds(default), *map(data.column, signals), *(data.names == x for x in names)])
    freedoms = np.array([_DEFAULT_FREEDOM, *[freedom] * (features.shape[1] - 1)])
    ((fitted, bias),) = fitting.regressions(features, data.wrong, freedoms)
    slope, *others = fitted.tolist()
    weights = dict(zip(signals, others, strict=False))
    for signal, weight in default.weights.items():
        weights[signal] = weights.get(signal, 0.0) + slope * weight
    bias += slope * default.bias
    # A name that was not seen gets the average offset.
    offsets = np.array(others[len(signals) :])
    average = float(offsets @ features.mean(0)[1 + len(signals) :])
    return FittedRule(weights, bias + average, offsets=dict(zip(names, (offsets - average).tolist(), strict=True)))


def _chosen(data: Claims, seed: int, every_signal: bool) -> FittedRule:
    """The regression with the least cross-validated log loss."""
    if not every_signal or len(set(data.groups)) < metrics.FOLDS:
        return _regression(data, 0.0)
    splits = metrics.folds(data.groups, seed)
    odds = fitting.out_of_fold(data, splits, lambda some, rest: [rest.odds(_regression(some, x)) for x in _FREEDOMS])
    losses = [log_loss(data.wrong, special.expit(own), labels=[False, True]) for own in odds]
    return _regression(data, _FREEDOMS[int(np.argmin(losses))])


def train(data: Claims, kinds: list[str], seed: int = 0, every_signal: bool = True) -> dict[str, FittedRule]:
    return {kind: _chosen(data[data.kinds == kind], seed, every_signal) for kind in kinds}


def out_of_fold(data: Claims, splits: list[metrics.Split], seed: int = 0, every_signal: bool = True) -> np.ndarray:
    """Each claim's doubt under the rules that were fitted without its fold."""
    kinds = sorted(set(data.kinds))
    return fitting.out_of_fold(data, splits, lambda some, rest: rest.doubts(train(some, kinds, seed, every_signal)))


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
    kinds = sorted(set(data.kinds))

    def learn(some: Claims) -> tuple[dict[str, FittedRule], np.ndarray] | None:
        if any(_shortfall(some[some.kinds == kind]) for kind in kinds):
            return None
        splits = metrics.folds(some.groups, seed)
        return train(some, kinds, seed, every_signal), out_of_fold(some, splits, seed, every_signal)

    tested = fitting.with_tested_cut_off(data, learn, lambda rules, x: x.doubts(rules), max_error, confidence, seed)
    # With no cut-off to suggest, a claim is kept only if its own chance of being wrong is within the limit.
    rules, cut_off, how = tested or (
        train(data, kinds, seed, every_signal),
        max_error if suggested is None else suggested["cut_off"],
        {"trained_on": len(doubts), "suggested": suggested},
    )
    measured = {
        **fitting.figures(data, doubts, seed),
        "out_of_fold": {
            name: compare.ranking(data.wrong, own, baseline, data.groups, labelled.baseline)
            for name, own in scores.items()
        },
        "cut_off": cut_off,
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
