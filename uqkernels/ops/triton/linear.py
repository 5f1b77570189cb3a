"""A linear layer with the norm before it, and the bias, activation, gate and residual after it.

One row is bound by reading the weight, so it takes one launch and no matrix unit. A program streams a few of the
weight's rows, and keeps a partial sum for each of their columns, so that its threads meet only at the end. An RMS norm
is one scale for the whole row: the program sums the squares as it goes, and scales its results last.

More rows go to cuBLAS, between a kernel for the norm and one for the activation.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_map_only

from uqkernels.ops._options import LinearOptions
from uqkernels.ops.triton._launch import INTERPRETED, cdiv, launch, power_of_two
from uqkernels.ops.triton._math import exp, narrow

# The rows of a weight that a program streams. The interpreter's time goes with the number of programs.
STREAMED_ROWS = 64 if INTERPRETED else 4
_COLUMNS = 1024  # 16 bytes of each row for each of 128 threads


def streamed_columns(width: int, most: int = _COLUMNS) -> int:
    return min(most, power_of_two(width))


@triton.jit
def _piece(rows, start, k, K: tl.constexpr):
    """Weights are read once a step, so they should not push the activations out of the cache."""
    return tl.load(rows[:, None] + start + k, start + k < K, 0.0, eviction_policy="evict_first")


@triton.jit
def row_products(x, first, second, norm_weight, eps, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """The normed row `x` times two sets of a weight's rows. `first` and `second` have a pointer for each row."""
    k = tl.arange(0, BLOCK_K)[None, :]
    next_first, next_second = _piece(first, 0, k, K), _piece(second, 0, k, K)
    sums_first, sums_second = tl.zeros(next_first.shape, tl.float32), tl.zeros(next_first.shape, tl.float32)
    # A tile with many rows is too narrow for 128-bit loads of `x`, unless each of its rows loads its own.
    own_k = tl.broadcast_to(k, next_first.shape) if next_first.shape[0] > 2 else k
    squares = tl.zeros(own_k.shape, tl.float32)
    for start in range(0, K, BLOCK_K):
        own_first, own_second = next_first, next_second
        next_first, next_second = _piece(first, start + BLOCK_K, k, K), _piece(second, start + BLOCK_K, k, K)
        values = tl.load(x + start + own_k, start + own_k < K, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + start + own_k, start + own_k < K, 0.0).to(tl.float32)
        sums_first += own_first.to(tl.float32) * values
        sums_second += own_second.to(tl.float32) * values
    scale = 1.0
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    return tl.sum(sums_first, 1) * scale, tl.sum(sums_second, 1) * scale


@triton.jit
def plus(y, vector, index):
    if vector is not None:
        y += tl.load(vector + index).to(tl.float32)
    return y


@triton.jit
def _activate(y, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "silu":
        y = y / (1 + exp(-y))
    elif ACTIVATION == "gelu":
        y = y * (1 + tl.erf(y * 0.7071067811865476)) / 2
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        y = y / (1 + exp(-y * (1.5957691216057308 + 0.07135481627260025 * y * y)))
    elif ACTIVATION == "quick_gelu":
        y = y / (1 + exp(-1.702 * y))
    return y


@triton.jit
def _linear_row(
    x, weight, gate, out, bias, gate_bias, residual, norm_weight, eps,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, PAIRS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A pair is one output's rows of the weight and of the gate or, with no gate, the rows of two outputs."""
    n = tl.program_id(0) * (PAIRS if gate is not None else 2 * PAIRS) + tl.arange(0, PAIRS)
    read = tl.minimum(n, N - 1).to(tl.int64)  # Past the end, the last row is read again and nothing is stored.
    if gate is not None:
        y, gating = row_products(x, weight + read * K, gate + read * K, norm_weight, eps, K, BLOCK_K)
        y = plus(y, bias, read) * _activate(plus(gating, gate_bias, read), ACTIVATION)
    else:
        other = tl.minimum(n + PAIRS, N - 1).to(tl.int64)
        y, more = row_products(x, weight + read * K, weight + other * K, norm_weight, eps, K, BLOCK_K)
        y, more = _activate(plus(y, bias, read), ACTIVATION), _activate(plus(more, bias, other), ACTIVATION)
        tl.store(out + n + PAIRS, narrow(plus(more, residual, other), out.dtype.element_ty), n + PAIRS < N)
    tl.store(out + n, narrow(plus(y, residual, read), out.dtype.element_ty), n < N)


@triton.jit
def _norm(x, out, weight, bias, eps, K: tl.constexpr, CENTRE: tl.constexpr, BLOCK: tl.constexpr):
    k, first = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * K
    y = tl.load(x + first + k, k < K, 0.0).to(tl.float32)
    if CENTRE:
        y = tl.where(k < K, y - tl.sum(y) / K, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / K + eps) * tl.load(weight + k, k < K, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + k, k < K, 0.0).to(tl.float32)
    tl.store(out + first + k, narrow(y, out.dtype.element_ty), k < K)


@triton.jit
def _gate(y, gating, residual, N: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    """In place, on the products [rows, N]."""
    blocks: tl.constexpr = (N + BLOCK - 1) // BLOCK
    n = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    index = (tl.program_id(0) // blocks).to(tl.int64) * N + n
    value = tl.load(y + index, n < N, 0.0).to(tl.float32)
    if gating is not None:
        value *= _activate(tl.load(gating + index, n < N, 0.0).to(tl.float32), ACTIVATION)
    else:
        value = _activate(value, ACTIVATION)
    if residual is not None:
        value += tl.load(residual + index, n < N, 0.0).to(tl.float32)
    tl.store(y + index, narrow(value, y.dtype.element_ty), n < N)


def normed(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, centre: bool = False) -> Tensor:
    """The RMS norm of each row of `x` or, with `centre`, its layer norm. All the tensors are contiguous."""
    out, block = torch.empty_like(x), power_of_two(x.shape[1])
    launch(_norm, len(x), x, out, weight, bias, eps, x.shape[1], centre, block, num_warps=max(1, min(16, block // 512)))
    return out


def linear(x: Tensor, weight: Tensor, o: LinearOptions) -> Tensor:
    x, o = x.contiguous(), tree_map_only(Tensor, Tensor.contiguous, o)
    outputs, width = weight.shape
    streams = len(x) == 1 and weight.is_contiguous()
    norm_weight = o.norm_weight
    if norm_weight is not None and not (streams and o.norm == "rms" and o.norm_bias is None):
        x, norm_weight = normed(x, norm_weight, o.eps, o.norm_bias, o.norm == "layer"), None
    if streams:
        out, pairs = x.new_empty(1, outputs), STREAMED_ROWS // 2
        launch(
            _linear_row, cdiv(outputs, STREAMED_ROWS if o.gate is None else pairs),
            x, weight, o.gate, out, o.bias, o.gate_bias, o.residual, norm_weight, o.eps,
            outputs, width, o.activation, pairs, streamed_columns(width), num_stages=1,
        )  # fmt: skip
        return out
    y = F.linear(x, weight.to(x.dtype), o.bias)
    gating = None if o.gate is None else F.linear(x, o.gate.to(x.dtype), o.gate_bias)
    if gating is not None or o.activation is not None or o.residual is not None:
        launch(_gate, len(x) * cdiv(outputs, _COLUMNS), y, gating, o.residual, outputs, o.activation, _COLUMNS)
    return y
