"""`topk_mask`, which picks VAUQ's core."""

from typing import Any

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._reference import Examples, Random


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float, *, backend: str | None = None) -> Tensor:
    """Mark the highest `ratio` of each row's eligible scores. `scores`, `eligible` and the result are [B, N].

    A row with n eligible scores gets `max(1, int(n * ratio))` marks, or none when n or `ratio` is 0. A tie goes
    to the lower index, and NaN ranks last.
    """
    if (mask := _library.direct("try_topk_mask", backend, scores, eligible, ratio)) is not None:
        return mask
    check_name(backend)
    return operator(backend, constant(scores), eligible, ratio)


def check(scores: Tensor, eligible: Tensor, ratio: float) -> None:
    _checks.leading("scores", scores, "B", "N")
    _checks.matches("eligible", eligible, scores, torch.bool, scores.shape)
    if not 0 <= ratio <= 1:
        raise InputError(f"ratio must be between 0 and 1, not {ratio}")


def outputs(backend: str | None, scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


@_library.operator("(str? backend, Tensor scores, Tensor eligible, float ratio) -> Tensor", outputs)
def operator(backend: str | None, scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    check(scores, eligible, ratio)
    if scores.numel() == 0:
        return outputs(backend, scores)
    return _dispatch.run("topk_mask", backend, scores, eligible, ratio).contiguous()


def reference(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    count = (eligible.sum(-1, keepdim=True).double() * ratio).floor().clamp(min=1 if ratio > 0 else 0)
    # Two stable sorts: by score, then numbers before NaN before the ineligible.
    order = scores.float().argsort(dim=-1, descending=True, stable=True)
    tier = torch.where(eligible, scores.isnan().long(), 2)
    order = order.gather(-1, tier.gather(-1, order).argsort(dim=-1, stable=True))
    return (order.argsort(-1) < count) & eligible


def cpu(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    mask = eligible.new_empty(eligible.shape)
    _extension.kernels.topk_mask(scores, eligible, mask, float(ratio), DTYPES[scores.dtype], torch.get_num_threads())
    return mask


def examples(random: Random) -> Examples:
    scores, eligible = random(2, 150), random(2, 150) > 0
    yield "topk_mask", lambda backend: (topk_mask(scores, eligible, 0.6, backend=backend),)
