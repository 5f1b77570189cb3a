"""The two ways to predict that an answer is wrong, and the choice between them.

Both are logistic regressions. "Tuned VAUQ" has the VAUQ score as its one feature. The "probe" has the entropies,
each head's attention to the image, and a hidden state. Both also get the `reask` signal, if the results have it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from sklearn.metrics import log_loss

from uqkernels.evaluation.analysis import fitting, metrics
from uqkernels.scoring import formula
from uqkernels.scoring.calibration import entropy_features

ALPHAS = np.arange(101) / 20
_STRENGTHS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # scikit-learn's C: larger is less regularised


@dataclass(frozen=True)
class Evidence(fitting.Examples):
    """Labelled answers. G counts the (layers, mask ratio) pairs."""

    entropy: np.ndarray
    masked_entropy: np.ndarray  # [n, G]
    heads: np.ndarray  # [n, layers * H]
    states: np.ndarray  # [n, hidden]
    reask: np.ndarray  # [n, 2], as `reask_features` gives them, or [n, 0]


class Tuned(NamedTuple):
    """VAUQ's chosen settings. `combination` is a column of `Evidence.masked_entropy`."""

    combination: int
    alpha: float

    def vauq(self, data: Evidence) -> np.ndarray:
        return formula.vauq(data.entropy, data.masked_entropy[:, self.combination], self.alpha)

    def blocks(self, data: Evidence, probe: bool) -> list[np.ndarray]:
        """The features, in the order in which a calibration stores their weights."""
        if not probe:
            return [self.vauq(data)[:, None], data.reask]
        entropies = map(entropy_features, data.entropy, data.masked_entropy[:, self.combination])
        return [np.array(list(entropies)), data.heads, data.states, data.reask]


class Model(NamedTuple):
    """A fitted logistic regression: the probe, or else tuned VAUQ."""

    tuned: Tuned
    probe: bool
    weights: np.ndarray
    bias: float

    def risk(self, data: Evidence) -> np.ndarray:
        return special.expit(np.hstack(self.tuned.blocks(data, self.probe)) @ self.weights + self.bias)


def tune(data: Evidence) -> Tuned:
    """The combination and alpha with the best AUROC. A tie goes to the smaller alpha."""
    scores = (formula.vauq(data.entropy[:, None], data.masked_entropy, alpha) for alpha in ALPHAS)
    # AUROC rises with the wrong answers' rank sum.
    sums = [stats.rankdata(score, axis=0)[data.wrong].sum(0) for score in scores]
    alpha, combination = np.unravel_index(np.argmax(sums), np.shape(sums))
    return Tuned(int(combination), float(ALPHAS[alpha]))


def _logistic(data: Evidence, tuned: Tuned, probe: bool, strengths: tuple[float, ...]) -> list[Model]:
    """One model for each strength, with the features' scaling folded into its weights."""
    blocks = tuned.blocks(data, probe)
    # Each block has unit variance in all, or hundreds of states would drown four entropies.
    widths = np.concatenate([np.full(block.shape[1], block.shape[1]) for block in blocks])
    found = fitting.regressions(np.hstack(blocks).astype(float), data.wrong, widths**-0.5, strengths)
    return [Model(tuned, probe, weights, bias) for weights, bias in found]


def _models(data: Evidence, strengths: tuple[float, ...]) -> list[Model]:
    """The tuned VAUQ model, followed by one probe for each regularisation strength."""
    tuned = tune(data)
    return _logistic(data, tuned, False, (100.0,)) + (_logistic(data, tuned, True, strengths) if strengths else [])


class Trained(NamedTuple):
    vauq: Model
    probe: Model | None
    chosen: Model
    out_of_fold: np.ndarray  # the chosen model's cross-validated risks on the training items


def train(data: Evidence, seed: int = 0, probe: bool = True) -> Trained:
    """Fit both models. The probe is chosen only if cross-validation gives it a higher AUROC and a lower log loss."""
    strengths = _STRENGTHS if probe else ()
    splits = metrics.folds(data.groups, seed)
    risks = fitting.out_of_fold(data, splits, lambda some, rest: [own.risk(rest) for own in _models(some, strengths)])
    if not probe:
        (vauq,) = _models(data, ())
        return Trained(vauq, None, vauq, risks[0])
    losses = [log_loss(data.wrong, risk, labels=[False, True]) for risk in risks]
    best = 1 + int(np.argmin(losses[1:]))
    vauq, probed = _models(data, (strengths[best - 1],))
    wins = losses[best] < losses[0] and metrics.auroc(data.wrong, risks[best]) > metrics.auroc(data.wrong, risks[0])
    return Trained(vauq, probed, probed if wins else vauq, risks[best if wins else 0])
