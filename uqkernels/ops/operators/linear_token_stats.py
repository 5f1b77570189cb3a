"""`linear_token_stats`: the output layer and `token_stats` together, so that no logit is stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import as_rows, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._reference import Examples, Random, in_float32, slices
from uqkernels.ops.operators import token_stats
from uqkernels.ops.operators.token_stats import TokenStats, as_stats, joined, outputs


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> TokenStats:
    """Compute the `token_stats` of `hidden` [..., K] @ `weight` [V, K].T + `bias`, without storing the logits."""
    check_name(backend)
    rows, flat_targets = as_rows("hidden", hidden, targets)
    bias = None if bias is None else constant(bias)
    values = operator(backend, rows, constant(weight), flat_targets, bias, softcap)
    return as_stats(values, hidden.shape[:-1], targets)


def check(hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None) -> None:
    _checks.leading("hidden", hidden, "rows", "K")
    _checks.leading("weight", weight, "V", "K")
    _checks.matches("weight", weight, hidden, hidden.dtype, (len(weight), hidden.shape[1]))
    _checks.matches("targets", targets, hidden, torch.int64, hidden.shape[:1])
    _checks.matches("bias", bias, hidden, hidden.dtype, weight.shape[:1])
    _checks.softcap(softcap)
    if weight.numel() == 0:
        raise InputError(f"weight is empty: {list(weight.shape)}")


@_library.operator(
    "(str? backend, Tensor hidden, Tensor weight, Tensor? targets, Tensor? bias, float? softcap)"
    " -> (Tensor, Tensor, Tensor)",
    outputs,
)
def operator(backend: str | None, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    check(hidden, *rest)
    if len(hidden) == 0:
        return outputs(backend, hidden)
    return _dispatch.run("linear_token_stats", backend, hidden, *rest)


@in_float32
def reference(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`token_stats` for hidden [R, K] and weight [V, K]."""
    logits = F.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    return token_stats.reference(logits if softcap is None else softcap * torch.tanh(logits / softcap), targets)


def cpu(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, ...]:
    stats = outputs(None, hidden)
    _extension.kernels.linear_token_stats(
        hidden, weight, targets, bias, *stats, float(softcap or 0), DTYPES[hidden.dtype], torch.get_num_threads()
    )
    return stats


@in_float32
def pieces(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, ...]:
    found = []
    for part in slices(0, len(hidden), len(weight)):
        rows, tokens = hidden[part].float(), slices(0, len(weight), weight.shape[1])
        logits = torch.cat([F.linear(rows, weight[some].float()) for some in tokens], 1)
        logits = logits if bias is None else logits + bias
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        found.append(token_stats.reference(logits, None if targets is None else targets[part]))
    return joined(found)


def examples(random: Random) -> Examples:
    hidden, weight = random(3, 64), random(1001, 64) / 2
    targets = torch.tensor([0, 7, 1000], device=hidden.device)
    yield "linear_token_stats", lambda backend: linear_token_stats(hidden, weight, targets, backend=backend)
