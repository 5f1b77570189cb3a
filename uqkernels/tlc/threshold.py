"""The threshold with most recall at a target precision (the paper's Section 3.3.2)."""

from dataclasses import dataclass
from typing import Any

import torch

from uqkernels.errors import InputError


@dataclass(frozen=True)
class Threshold:
    """`confidence >= value` keeps `kept` of `mentions`, with this precision and recall of the correct ones.

    Where no threshold reaches the target, `reached` is False and `value` is the one that comes closest.
    """

    value: float
    reached: bool
    precision: float
    recall: float
    kept: int
    mentions: int
    correct: int


def fit_threshold(confidence: Any, correct: Any, precision: float = 0.99) -> Threshold:
    """Fit on one confidence and one truth value for each mention of a concept. NaN is never kept."""
    values = torch.as_tensor(confidence, dtype=torch.float32).cpu()  # what `ops.beam_rerank` compares
    truth = torch.as_tensor(correct).cpu()
    if values.dim() != 1 or values.shape != truth.shape:
        raise InputError(f"confidence and correct must be lists of one length, not {values.shape} and {truth.shape}")
    if not 0 < precision <= 1:
        raise InputError(f"precision must be above 0 and at most 1, not {precision}")
    if not ((truth == 0) | (truth == 1)).all():
        raise InputError("correct must hold only true and false")
    mentions, total = len(values), int(truth.sum())
    known = ~values.isnan()
    if not known.any():
        raise InputError("no concept was mentioned, so there is nothing to fit a threshold on")
    ranked, order = values[known].sort(descending=True)
    # A threshold cannot part equal confidences.
    cuts, ties = ranked.unique_consecutive(return_counts=True)
    kept = ties.cumsum(0)
    hits = truth[known][order].long().cumsum(0)[kept - 1]
    reachable = hits.double() / kept
    reached = bool(reachable.max() >= precision)
    # Of the cuts with most recall, argmax takes the first, which has the best precision.
    best = int(torch.where(reachable >= min(precision, float(reachable.max())), hits, -1).argmax())
    recall = int(hits[best]) / max(total, 1)
    return Threshold(float(cuts[best]), reached, float(reachable[best]), recall, int(kept[best]), mentions, total)
