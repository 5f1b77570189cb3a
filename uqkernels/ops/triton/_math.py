"""Arithmetic that the kernels share, written to be correct both on a GPU and in Triton's interpreter."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl

from uqkernels.ops.triton import _launch

_INTERPRETED = tl.constexpr(_launch.INTERPRETED)


def _interpreted_range(*bounds: Any) -> range:
    # Triton 3.6's interpreter cannot turn a run-time bound into an integer under NumPy 2.4 and later.
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


steps = _interpreted_range if _launch.INTERPRETED else tl.range


@triton.jit
def dot(a, b, total=None):
    """`total + a @ b` in float32, and never through TF32."""
    if _INTERPRETED:  # It would multiply bfloat16's bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to `dtype`, rounded to nearest even."""
    if _INTERPRETED and dtype == tl.bfloat16:  # It would truncate.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def exp(x):
    """An exponential in two instructions. `tl.exp` spends three more on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def finite_or_zero(peak):
    """What to subtract from scores whose maximum is `peak`, so that -inf less -inf never arises."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def soft_cap(x, cap):
    """`cap * tanh(x / cap)`. The hardware's tanh has 11 good bits, and the interpreter has none."""
    y = x * (1.0 / cap)
    square = y * y
    # Near zero `1 - decay` cancels, so Lambert's continued fraction serves there, good to 1e-8.
    small = square < 0.64
    decay = exp(-2.0 * tl.abs(y))
    above = tl.where(small, x * (945.0 + square * (105.0 + square)), tl.where(x < 0, -cap, cap) * (1.0 - decay))
    return above / tl.where(small, 945.0 + square * (420.0 + 15.0 * square), 1.0 + decay)
