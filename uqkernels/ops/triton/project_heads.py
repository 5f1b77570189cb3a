"""From a layer's input to its queries, keys and values, rotated and written to the cache.

One row takes one launch, built on the product in `linear.py`. The rotation mixes element d of a head with element
d + D/2, so a program streams both of those rows of the weight. A norm over each head, as in Qwen3, needs all the
head's elements, so a program then takes a whole head. More rows go to cuBLAS, and one kernel finishes their heads.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import HeadsOptions
from uqkernels.ops.triton._launch import cdiv, launch, power_of_two
from uqkernels.ops.triton._math import narrow
from uqkernels.ops.triton.linear import STREAMED_ROWS, normed, plus, row_products, streamed_columns

_HEADS_AT_ONCE = 16


@triton.jit
def _finish(low, high, d, real, out, cache, head_norm, eps, cos, sin, SIZE: tl.constexpr):
    """Norm, rotate and store the elements `d` and `d + SIZE / 2` of some heads. Heads are the first axis."""
    half: tl.constexpr = SIZE // 2
    inside = d < half
    if head_norm is not None:
        scale = tl.rsqrt(tl.sum(tl.where(inside, low * low + high * high, 0.0), 1) / SIZE + eps)[:, None]
        low *= scale * tl.load(head_norm + d, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(head_norm + half + d, inside, 0.0).to(tl.float32)
    if cos is not None:
        cos_low, sin_low = tl.load(cos + d, inside, 0.0), tl.load(sin + d, inside, 0.0)
        cos_high, sin_high = tl.load(cos + half + d, inside, 0.0), tl.load(sin + half + d, inside, 0.0)
        low, high = (
            low * cos_low.to(tl.float32) - high * sin_low.to(tl.float32),
            high * cos_high.to(tl.float32) + low * sin_high.to(tl.float32),
        )
    low, high = narrow(low, out.dtype.element_ty), narrow(high, out.dtype.element_ty)
    tl.store(out + d, low, real & inside)
    tl.store(out + half + d, high, real & inside)
    if cache is not None:
        pointers, kept = cache
        tl.store(pointers + d, low, real & inside & kept)
        tl.store(pointers + half + d, high, real & inside & kept)


@triton.jit
def _place(cache, strides, slot, head):
    return cache + slot.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1], slot >= 0


@triton.jit(do_not_specialize=["slots"])
def _project_row(
    x, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, norm_weight, eps, q_norm, k_norm, head_eps, cos, sin,
    q, k, v, k_cache, v_cache, strides, slots,
    K: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    parts: tl.constexpr = (SIZE // 2 + PAIRS - 1) // PAIRS
    head = tl.program_id(0) // parts
    d = tl.program_id(0) % parts * PAIRS + tl.arange(0, PAIRS)
    is_query, is_key = head < HEADS, (head >= HEADS) & (head < HEADS + KV_HEADS)
    if is_query:
        weight = q_weight
    elif is_key:
        weight, head = k_weight, head - HEADS
    else:
        weight, head = v_weight, head - HEADS - KV_HEADS
    first = (head * SIZE + tl.minimum(d, SIZE // 2 - 1)).to(tl.int64)
    second = first + SIZE // 2
    low, high = row_products(x, weight + first * K, weight + second * K, norm_weight, eps, K, BLOCK_K)

    d, slot = d[None, :], tl.load(slots)
    if is_query:
        a, b = plus(low, q_bias, first)[None, :], plus(high, q_bias, second)[None, :]
        _finish(a, b, d, True, q + head * SIZE, None, q_norm, head_eps, cos, sin, SIZE)
    elif is_key:
        a, b = plus(low, k_bias, first)[None, :], plus(high, k_bias, second)[None, :]
        _finish(a, b, d, True, k + head * SIZE, _place(k_cache, strides, slot, head), k_norm, head_eps, cos, sin, SIZE)
    else:
        a, b = plus(low, v_bias, first)[None, :], plus(high, v_bias, second)[None, :]
        _finish(a, b, d, True, v + head * SIZE, _place(v_cache, strides, slot, head), None, head_eps, None, None, SIZE)


@triton.jit
def _finish_in_place(x, row, head, d, cache, head_norm, eps, cos, sin, HEADS: tl.constexpr, SIZE: tl.constexpr):
    own, real = x + (row * HEADS + head) * SIZE, head < HEADS
    low = tl.load(own + d, real & (d < SIZE // 2), 0.0).to(tl.float32)
    high = tl.load(own + SIZE // 2 + d, real & (d < SIZE // 2), 0.0).to(tl.float32)
    _finish(low, high, d, real, own, cache, head_norm, eps, cos, sin, SIZE)


@triton.jit(do_not_specialize=["slots"])
def _finish_heads(
    q, k, v, q_norm, k_norm, eps, cos, sin, k_cache, v_cache, strides, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes the same few heads of one row's queries, keys and values."""
    blocks: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    row = (tl.program_id(0) // blocks).to(tl.int64)
    head = (tl.program_id(0) % blocks * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    d, slot = tl.arange(0, BLOCK_D)[None, :], tl.load(slots + row)
    cos, sin = cos + row * SIZE, sin + row * SIZE
    _finish_in_place(q, row, head, d, None, q_norm, eps, cos, sin, HEADS, SIZE)
    _finish_in_place(k, row, head, d, _place(k_cache, strides, slot, head), k_norm, eps, cos, sin, KV_HEADS, SIZE)
    _finish_in_place(v, row, head, d, _place(v_cache, strides, slot, head), None, eps, None, None, KV_HEADS, SIZE)


def project_heads(x: Tensor, o: HeadsOptions) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), (_, _, kv_heads, size) = x.shape, o.k_cache.shape
    heads, weights = len(o.q_weight) // size, (o.q_weight, o.k_weight, o.v_weight)
    biases, rotation = (o.q_bias, o.k_bias, o.v_bias), (o.q_norm, o.k_norm, o.head_eps, o.cos, o.sin)
    cache, half = (o.k_cache, o.v_cache, o.k_cache.stride()[::2], o.slots), power_of_two(size // 2)
    if rows == 1:
        q, k, v = (x.new_empty(1, count, size) for count in (heads, kv_heads, kv_heads))
        pairs, columns, warps = min(half, STREAMED_ROWS // 2), streamed_columns(width), 4
        if o.q_norm is not None:  # As many partial sums for each thread as in the other form.
            pairs, columns, warps = half, streamed_columns(width, 8192 // half), 16
        launch(
            _project_row, (heads + 2 * kv_heads) * cdiv(size // 2, pairs),
            x, *weights, *biases, o.norm_weight, o.eps, *rotation, q, k, v, *cache,
            width, heads, kv_heads, size, pairs, columns, num_warps=warps, num_stages=1,
        )  # fmt: skip
        return q, k, v
    x = normed(x, o.norm_weight, o.eps)
    q, k, v = (F.linear(x, weight, bias).view(rows, -1, size) for weight, bias in zip(weights, biases, strict=True))
    launch(
        _finish_heads, rows * cdiv(heads, _HEADS_AT_ONCE),
        q, k, v, *rotation, *cache, heads, kv_heads, size, _HEADS_AT_ONCE, half,
    )  # fmt: skip
    return q, k, v
