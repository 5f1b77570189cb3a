"""Attention with an online softmax, from one decoded token to a long prefill.

The query heads of a group are folded into rows, so one read of a key serves them all, and hidden keys are not
read. A program takes one tile of rows and one share of their keys. Decoding has a 16-row tile and as many
shares as fill the chip, which `merge.py` then combines; a prefill has 128-row tiles and one share. The shares
are cut on the device from `kv_len`, so a half-empty static cache is spread evenly too.

With few rows the scores are kept, 4 bytes a key and row, and the merge turns them into mass. With many, that
would cost more than reading the keys again, which `attention_mass.py` does.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import AttentionOptions, key_shape
from uqkernels.ops.triton._keys import (
    VISIBILITY,
    cache_strides,
    filled_length,
    first_seen,
    last_seen,
    load_vectors,
    locate,
    page_size,
    position_of,
    to_scores,
    visibility,
)
from uqkernels.ops.triton._launch import Chip, cdiv, chip, launch, power_of_two, with_row_stride
from uqkernels.ops.triton._math import dot, exp, finite_or_zero, narrow, steps
from uqkernels.ops.triton.attention_mass import attention_mass
from uqkernels.ops.triton.merge import MAX_SPLITS, merge


@triton.jit(do_not_specialize=[*VISIBILITY, "sinks", "batches", "kv_heads", "rows", "keys", "splits"])
def _attention(
    q, k, v, out, lse, kept_scores, q_strides, k_strides, v_strides,
    kv_len, key_mask, mask_stride, table, table_stride, pages, positions, positions_stride, window, causal,
    scale, softcap, sinks, batches, kv_heads, rows, keys, splits,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Writes out [splits, B, Q, H, D], lse [splits, B, H, Q] and kept_scores [B, H, Q, N]."""
    program = tl.program_id(0)
    tiles = tl.cdiv(rows * GROUP, BLOCK_M)
    tile = tiles - 1 - program % tiles  # The last rows see the most keys, so they start first.
    split = program // tiles % splits
    kv_head = (program // tiles // splits % kv_heads).to(tl.int64)
    batch = (program // tiles // splits // kv_heads).to(tl.int64)

    folded = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row = folded // GROUP
    head = kv_head * GROUP + folded % GROUP
    real = row < rows
    q_offset = batch * q_strides[0] + head * q_strides[1] + row.to(tl.int64) * q_strides[2]
    queries = load_vectors(q, q_offset, real, q_strides[3], SIZE, BLOCK_D)

    length = filled_length(kv_len, batch, keys)
    own_slot = last_seen(row, rows, length, causal)
    begin = first_seen(last_seen(tile * BLOCK_M // GROUP, rows, length, causal), window, positions)
    end = last_seen(tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // GROUP, rows - 1), rows, length, causal) + 1
    share = tl.cdiv(tl.maximum(end - begin, 0), splits)
    begin += split * share
    end = tl.minimum(end, begin + share)
    if window is not None:
        placed = real & (own_slot >= 0)
        own_position = position_of(own_slot, placed, batch, positions, positions_stride).to(tl.int64)
        horizon = tl.maximum(own_position - window + 1, -(2**31)).to(tl.int32)  # the earliest position seen
        tile_horizon = tl.min(tl.where(placed, horizon, 2**31 - 1))

    # A sink is a key with no value, which the first share has seen before it starts.
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head, real & (split == 0), float("-inf"))
    total = tl.where(peak == peak, 1.0, peak)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    heads = kv_heads * GROUP
    k += kv_head * k_strides[1]
    v += kv_head * v_strides[1]
    if kept_scores is not None:
        # Built from `slot` in the loop, these would change layout through shared memory at every step.
        column = tl.where(real[:, None], tl.arange(0, BLOCK_N)[None, :], 2**31 - 1)
        kept = kept_scores + (((batch * heads + head) * rows + row) * keys)[:, None] + tl.arange(0, BLOCK_N)

    for start in steps(begin, end, BLOCK_N):
        slot = start + tl.arange(0, BLOCK_N)
        inside = slot < end
        live, page, place = locate(slot, inside, batch, key_mask, mask_stride, table, table_stride, pages, PAGE)
        if window is not None:
            position = position_of(slot, inside, batch, positions, positions_stride)
            live &= position >= tile_horizon
        block = load_vectors(k, page * k_strides[0] + place * k_strides[2], live, k_strides[3], SIZE, BLOCK_D)
        scores = to_scores(dot(queries, tl.trans(block)), scale, softcap)
        # One comparison a score: a hidden key is moved past every row.
        visible = tl.where(live, slot, 2**31 - 1)[None, :] <= own_slot[:, None]
        if window is not None:
            visible &= position[None, :] >= horizon[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        if kept_scores is not None:
            tl.store(kept + start, scores, column < end - start)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(new_peak)
        p = exp(scores - shift[:, None])
        decay = exp(peak - shift)
        peak = new_peak
        total = total * decay + tl.sum(p, 1)
        block = load_vectors(v, page * v_strides[0] + place * v_strides[2], live, v_strides[3], SIZE, BLOCK_D)
        weighted = dot(narrow(p, block.dtype), block, weighted * decay[:, None])

    part = split * batches + batch
    tl.store(lse + (part * heads + head) * rows + row, peak + tl.log(total), real)
    weighted = tl.where(total[:, None] == 0, 0.0, weighted * (1.0 / total)[:, None])
    element = tl.arange(0, BLOCK_D)[None, :]
    out += ((part * rows + row) * heads + head)[:, None] * SIZE + element
    tl.store(out, narrow(weighted, out.dtype.element_ty), real[:, None] & (element < SIZE))


class _Plan(NamedTuple):
    """All that selects a compiled kernel. None of it depends on the number of keys."""

    blocks: tuple[int, int, int]  # rows, keys, elements
    warps: int
    stages: int
    programs: int  # for each share of the keys
    splits_to_fill: int  # one program for each multiprocessor
    most_splits: int  # two for each: a third would wait for shared memory


@functools.lru_cache(maxsize=1024)
def _plan(gpu: Chip, groups: int, folded_rows: int, size: int, itemsize: int, paged: bool, elaborate: bool) -> _Plan:
    block_d = max(16, power_of_two(size))
    if itemsize == 4:  # No matrix units, and both operands pass through registers.
        block_m = 16 if folded_rows <= 16 or block_d > 128 else 32
        block_n, warps = 32, 4 if block_d <= 64 else 8
    else:
        plenty = folded_rows > 64 and groups * cdiv(folded_rows, 128) >= 2 * gpu.multiprocessors
        block_m = 16 if folded_rows <= 16 else 128 if plenty and block_d <= 128 else 64
        warps = 8 if block_m * block_d > 64 * 128 or block_m == 128 else 4
        # The most that does not spill. Only Hopper multiplies straight from shared memory, and pages,
        # positions and a soft cap each take registers.
        crowded = block_m > 16 and (gpu.capability != 90 or paged or elaborate)
        block_n = 32 if block_d > 128 or (block_d == 128 and crowded) else 64
    stages = gpu.stages(2 * block_n * block_d * itemsize, block_m * (block_d * itemsize + block_n * 4), 3)
    if paged:  # Triton gives half of the pipeline's depth to the page numbers.
        stages = 2 * stages - 1
    programs = groups * cdiv(folded_rows, block_m)
    most_splits = max(1, min(MAX_SPLITS, 2 * gpu.multiprocessors // programs))
    if most_splits > 32:  # The merge's tile is a power of two, and 66 splits would double it.
        most_splits = power_of_two(most_splits + 1) // 2
    fill = cdiv(gpu.multiprocessors, programs)
    return _Plan((block_m, block_n, block_d), warps, stages, programs, fill, most_splits)


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    kv_heads, keys = key_shape(k, o.block_table)
    group = heads // kv_heads
    page = page_size(k, o)
    elaborate = o.softcap is not None or (o.window is not None and o.positions is not None)
    plan = _plan(chip(q.device), batch * kv_heads, rows * group, size, q.element_size(), page is not None, elaborate)
    block_m, block_n, _ = plan.blocks
    # A share is a whole block of keys if that fills the chip, and never has fewer keys than rows.
    splits = min(plan.most_splits, max(cdiv(keys, block_n), min(plan.splits_to_fill, cdiv(keys, block_m))))

    out = part_out = q.new_empty(batch, rows, heads, size)
    lse = part_lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
    if plan.most_splits > 1:
        part_out = lse.new_empty(splits, batch, rows, heads, size)
        part_lse = lse.new_empty(splits, batch, heads, rows)
    # The merge relies on all rows having been scored against one range of keys.
    fused = o.mass is not None and (rows == 1 or rows * group <= min(32, block_m))
    scores = lse.new_empty(batch, heads, rows, keys) if fused else None

    launch(
        _attention, plan.programs * splits,
        q, k, v, part_out, part_lse, scores, q.stride(), cache_strides(k, o), cache_strides(v, o),
        *visibility(k, o), o.scale, o.softcap, with_row_stride(o.sinks)[0],
        batch, kv_heads, rows, keys, splits, group, size, page, *plan.blocks,
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    if fused or plan.most_splits > 1:
        merge(part_out, part_lse, out, lse, scores, splits, plan.most_splits, o)
    if o.mass is not None and not fused:
        attention_mass(q, k, lse, o)
    return out.transpose(1, 2), lse
