"""Each key's probability, summed over rows, from a log-sum-exp that is already known.

A program owns a block of keys for one query head, holds it, and streams past it the rows that can see it. The
keys are the product's left side, so the sum over rows stays within a thread. A mass summed over heads goes
through a per-head buffer, because one program for all heads would leave the chip empty at batch 1.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import AttentionOptions, key_shape
from uqkernels.ops.triton._keys import (
    VISIBILITY,
    as_stored,
    cache_strides,
    filled_length,
    last_seen,
    load_vectors,
    locate,
    page_size,
    position_of,
    to_scores,
    visibility,
    widen,
)
from uqkernels.ops.triton._launch import Chip, cdiv, chip, launch, power_of_two, with_row_stride
from uqkernels.ops.triton._math import dot, exp, steps


@triton.jit
def probabilities(block, queries, lse, real, scale, softcap):
    """`exp(score - lse)` as [keys, rows], and which rows count. `lse` has a pointer for each row."""
    row_lse = tl.load(lse, real, 0.0)
    p = exp(to_scores(dot(block, tl.trans(queries)), scale, softcap) - row_lse[None, :])
    return p, real & (tl.abs(row_lse) != float("inf"))


@triton.jit(
    do_not_specialize=[
        *VISIBILITY, "lse", "mass", "mass_batch_stride", "mass_head_stride", "mass_key_stride", "row_weight",
        "weight_stride", "heads", "group", "rows", "keys", "accumulate",
    ]
)  # fmt: skip
def _attention_mass(
    q, k, lse, q_strides, k_strides, mass, mass_batch_stride, mass_head_stride, mass_key_stride,
    kv_len, key_mask, mask_stride, table, table_stride, pages, positions, positions_stride, window, causal,
    scale, softcap, row_weight, weight_stride, heads, group, rows, keys, accumulate,
    SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    blocks = tl.cdiv(keys, BLOCK_N)
    head = (program % heads).to(tl.int64)  # A group's heads run together, and share their keys in the L2.
    first_slot = program // heads % blocks * BLOCK_N
    batch = (program // heads // blocks).to(tl.int64)

    length = filled_length(kv_len, batch, keys)
    slot = first_slot + tl.arange(0, BLOCK_N)
    inside = slot < length
    live, page, place = locate(slot, inside, batch, key_mask, batch * mask_stride, table, table_stride, pages, PAGE)
    k_offset = page * k_strides[0] + head // group * k_strides[1] + place * k_strides[2]
    block = widen(load_vectors(k, k_offset, live, k_strides[3], SIZE, BLOCK_D), q.dtype.element_ty)
    seen_from = tl.where(live, slot, 2**31 - 1)

    begin = causal * tl.maximum(first_slot - (length - rows), 0)
    end = tl.where(first_slot < length, rows, 0)
    if window is not None:
        reach = position_of(slot, inside, positions, batch * positions_stride).to(tl.int64) + window
        if positions is None:
            end = tl.minimum(end, tl.max(reach) - (length - rows)).to(tl.int32)

    q += batch * q_strides[0] + head * q_strides[1]
    lse += (batch * heads + head) * rows
    added = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in steps(begin, end, BLOCK_M):
        row = start + tl.arange(0, BLOCK_M)
        real = row < end
        queries = load_vectors(q, row.to(tl.int64) * q_strides[2], real, q_strides[3], SIZE, BLOCK_D)
        p, counts = probabilities(block, queries, lse + row, real, scale, softcap)
        if row_weight is not None:
            weight = tl.load(row_weight + batch * weight_stride + row, real, 0.0)
            p *= weight[None, :]
            counts &= weight != 0
        own_slot = last_seen(row, rows, length, causal)
        visible = seen_from[:, None] <= tl.where(counts, own_slot, -1)[None, :]
        if window is not None:
            own_position = position_of(own_slot, real & (own_slot >= 0), positions, batch * positions_stride)
            visible &= own_position[None, :] < reach[:, None]
        added += tl.where(visible, p, 0.0)

    mass += batch * mass_batch_stride + head * mass_head_stride + slot.to(tl.int64) * mass_key_stride
    before = tl.load(mass, (slot < keys) & (accumulate != 0), 0.0)
    tl.store(mass, before + tl.sum(added, 1), slot < keys)


def mass_tiles(gpu: Chip, size: int, itemsize: int) -> tuple[tuple[int, int, int], int]:
    """The blocks of (rows, keys, elements), and the depth of the pipeline."""
    block_d = max(16, power_of_two(size))
    block_m, block_n = (16, 32) if itemsize == 4 else (32, 64)
    return (block_m, block_n, block_d), gpu.stages(block_m * block_d * itemsize, block_n * block_d * itemsize, 3)


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    assert o.mass is not None
    batch, heads, rows, size = q.shape
    kv_heads, keys = key_shape(k, o.block_table)
    per_head = o.mass if o.mass.dim() == 3 else o.mass.new_empty(batch, heads, keys)
    blocks, stages = mass_tiles(chip(q.device), size, q.element_size())
    launch(
        _attention_mass, batch * heads * cdiv(keys, blocks[1]),
        q, as_stored(k), lse.contiguous(), q.stride(), cache_strides(k, o), per_head, *per_head.stride(),
        *visibility(k, o), o.scale, o.softcap, *with_row_stride(o.row_weight),
        heads, heads // kv_heads, rows, keys, int(per_head is o.mass), size, page_size(k, o),
        *blocks, num_stages=stages,
    )  # fmt: skip
    if per_head is not o.mass:
        o.mass.add_(per_head.sum(1))
