"""Attention for segments of any lengths that lie end to end, each continuing a prefix of a cached sequence.

A program takes one tile of one segment's rows through the cached keys and then through the segment's own, under a
single online softmax. As in `attention.py`, a group's heads are folded into rows, and the keys are split into
shares when the tiles alone would not fill the chip.

The host never learns the segments' lengths, and the grid is not padded to the longest. A segment that starts at
folded row r, with s segments before it, gets the tiles from `r // BLOCK_M + s` on. That leaves each segment enough
tiles and at most one too many, and needs no running sum: a program finds its segment from `row_starts` alone.
Rows before the first segment and after the last form two more segments, which see no key.

The mass comes from a second kernel, once the log-sum-exp is known. Each of its programs owns a block of cached
keys in one line of the mass, as in `attention_mass.py`.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import PackedOptions, key_shape
from uqkernels.ops.triton._keys import (
    as_stored,
    cache_strides,
    filled_length,
    horizon_of,
    load_vectors,
    locate,
    page_size,
    position_of,
    widen,
    window_of,
)
from uqkernels.ops.triton._launch import cdiv, chip, launch, with_row_stride
from uqkernels.ops.triton._math import steps
from uqkernels.ops.triton._merge import merge
from uqkernels.ops.triton._softmax import attend_keys, plan_tiles, start_softmax, store_rows
from uqkernels.ops.triton.attention_mass import mass_tiles, probabilities

_SEARCH = tl.constexpr(128)  # how many of `row_starts` a program reads at a time

# The kernels' parameters for `_segments`, in order. Their values must not cause a recompilation.
_SEGMENTS = (
    "row_starts", "sequence", "prefix_len", "segments", "rows", "batches", "keys",
    "key_mask", "mask_stride", "table", "table_stride", "pages", "positions", "window",
)  # fmt: skip


def _segments(q: Tensor, k_cache: Tensor, o: PackedOptions) -> tuple[Any, ...]:
    batches = (k_cache if o.block_table is None else o.block_table).shape[0]
    return (
        o.row_starts.contiguous(), o.sequence.contiguous(), o.prefix_len.contiguous(),
        o.sequence.shape[0], q.shape[0], batches, key_shape(k_cache, o.block_table)[1],
        *with_row_stride(o.key_mask), *with_row_stride(o.block_table), k_cache.shape[0],
        with_row_stride(None if o.window is None else o.positions)[0], window_of(o),
    )  # fmt: skip


@triton.jit
def _load_starts(row_starts, index, wanted, rows):
    return tl.minimum(tl.maximum(tl.load(row_starts + index, wanted, 0), 0), rows)


@triton.jit
def _segment_of_tile(tile, row_starts, segments, rows, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """The segment that owns `tile`: -1 for the rows before the first, and `segments` for those after the last.

    Segment s has the tiles from `c[s] + s + 1` on, where c[s] is the highest `start * GROUP // BLOCK_M` so far. The
    first segment past `tile` is therefore the least `max(j, tile - c[j])`, which takes one reduction and no scan.
    """
    following = tl.zeros([_SEARCH], tl.int32) + segments + 1
    for first in steps(0, segments + 1, _SEARCH):
        index = first + tl.arange(0, _SEARCH)
        wanted = index <= segments
        bound = tl.maximum(index, tile - _load_starts(row_starts, index, wanted, rows) * GROUP // BLOCK_M)
        following = tl.minimum(following, bound)  # An index past the last bounds nothing.
    return tl.min(following) - 1


@triton.jit
def _rows_of(segment, row_starts, segments, rows):
    """Where a segment's rows start and stop. No two segments overlap, even if `row_starts` decreases."""
    highest = tl.zeros([_SEARCH], tl.int32)
    for first in steps(0, segment + 1, _SEARCH):
        index = first + tl.arange(0, _SEARCH)
        highest = tl.maximum(highest, _load_starts(row_starts, index, index <= segment, rows))
    start = tl.max(highest)
    stop = tl.where(segment < segments, _load_starts(row_starts, segment + 1, segment < segments, rows), rows)
    return start, tl.maximum(start, stop)


@triton.jit
def _prefix_of(segment, sequence, prefix_len, batches, keys):
    """The cached sequence that a segment continues, and how many of its slots count: none if it does not exist."""
    batch = tl.load(sequence + segment)
    exists = (batch >= 0) & (batch < batches)
    return tl.where(exists, batch, 0).to(tl.int64), tl.where(exists, filled_length(prefix_len, segment, keys), 0)


@triton.jit(do_not_specialize=[*_SEGMENTS, "row_mask", "sinks", "kv_heads", "tiles", "splits"])
def _packed_attention(
    q, k, v, k_cache, v_cache, out, lse, q_strides, k_strides, v_strides, k_cache_strides, v_cache_strides,
    row_starts, sequence, prefix_len, segments, rows, batches, keys,
    key_mask, mask_stride, table, table_stride, pages, positions, window,
    row_mask, scale, softcap, sinks, kv_heads, tiles, splits,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Writes out [splits, T, H, D] and lse [splits, T, H]."""
    # Tiles vary fastest, so segments that share a prefix run together and find its keys in the L2 cache.
    program = tl.program_id(0)
    tile = tiles - 1 - program % tiles  # The last rows of a segment see the most keys, so they start first.
    split = program // tiles % splits
    kv_head = (program // tiles // splits).to(tl.int64)

    segment = _segment_of_tile(tile, row_starts, segments, rows, GROUP, BLOCK_M)
    start, stop = _rows_of(segment, row_starts, segments, rows)
    first_folded = (tile - (start * GROUP // BLOCK_M + segment + 1)) * BLOCK_M
    if first_folded >= (stop - start) * GROUP:
        return
    stray = (segment < 0) | (segment == segments)
    segment = tl.where(stray, 0, segment).to(tl.int64)
    batch, prefix = _prefix_of(segment, sequence, prefix_len, batches, keys)

    folded = first_folded + tl.arange(0, BLOCK_M)
    row = folded // GROUP  # counted from the segment's start
    head = kv_head * GROUP + folded % GROUP
    real = row < stop - start
    first_row = start.to(tl.int64)
    q_offset = (first_row + row) * q_strides[0] + head * q_strides[1]
    queries = load_vectors(q, q_offset, real, q_strides[2], SIZE, BLOCK_D)

    # The shares are cut from one range of slots, in which the segment's own keys follow the cached ones.
    begin = tl.zeros_like(prefix)
    end = tl.where(stray, 0, prefix + tl.minimum((first_folded + BLOCK_M - 1) // GROUP + 1, stop - start))
    horizon = None
    own_horizon = None
    if window is not None:
        own_position = position_of(row, real, positions, first_row)
        own_horizon = horizon_of(own_position, real, window)
        if positions is None:
            horizon = horizon_of(prefix + row, real, window)
            begin = tl.maximum(tl.min(horizon), 0)
        else:
            horizon = own_horizon
            begin = tl.minimum(tl.maximum(tl.min(horizon), 0), prefix)
    share = tl.cdiv(tl.maximum(end - begin, 0), splits)
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak, total, weighted = start_softmax(sinks, head, real & (split == 0), BLOCK_M, BLOCK_D)
    peak, total, weighted = attend_keys(
        peak, total, weighted, queries, prefix + tl.zeros_like(row), horizon, scale, softcap,
        k_cache + kv_head * k_cache_strides[1], v_cache + kv_head * v_cache_strides[1],
        k_cache_strides, v_cache_strides, batch, begin, tl.minimum(end, prefix),
        key_mask, segment * mask_stride, table, table_stride, pages, None, 0, None, real,
        SIZE, PAGE, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    # The own keys are read as a dense cache in which a sequence begins at every row.
    peak, total, weighted = attend_keys(
        peak, total, weighted, queries, row, own_horizon, scale, softcap,
        k + kv_head * k_strides[1], v + kv_head * v_strides[1],
        k_strides, v_strides, first_row, tl.maximum(begin - prefix, 0), end - prefix,
        row_mask, first_row, None, 0, 0, positions, first_row, None, real,
        SIZE, None, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    index = (split.to(tl.int64) * rows + first_row + row) * (kv_heads * GROUP) + head
    store_rows(peak, total, weighted, out + index * SIZE, lse + index, real, SIZE, BLOCK_D)


@triton.jit
def _span_of(line, mass_rows, span_stride, row_starts, segments, rows):
    """For a line of the mass: its segment, that segment's first row, and where the line's rows begin and end."""
    if mass_rows is None:
        start, stop = _rows_of(line, row_starts, segments, rows)
        return line, start, start, stop
    else:
        span = mass_rows + line.to(tl.int64) * span_stride
        begin = tl.maximum(tl.load(span), 0)
        following = tl.zeros([_SEARCH], tl.int32) + segments + 1
        for first in steps(0, segments + 1, _SEARCH):
            index = first + tl.arange(0, _SEARCH)
            later = _load_starts(row_starts, index, index <= segments, rows) > begin
            following = tl.where(later, tl.minimum(following, index), following)
        segment = tl.min(following) - 1
        start, stop = _rows_of(segment, row_starts, segments, rows)
        stray = (segment < 0) | (segment == segments)
        end = tl.where(stray, 0, tl.minimum(tl.load(span + 1), stop))
        return tl.where(stray, 0, segment), start, tl.minimum(begin, rows), tl.maximum(end, 0)


@triton.jit(
    do_not_specialize=[
        *_SEGMENTS, "lse", "mass", "mass_line_stride", "mass_head_stride", "mass_key_stride", "mass_rows",
        "span_stride", "heads", "group", "accumulate",
    ]
)  # fmt: skip
def _packed_mass(
    q, k_cache, lse, q_strides, k_strides, mass, mass_line_stride, mass_head_stride, mass_key_stride,
    row_starts, sequence, prefix_len, segments, rows, batches, keys,
    key_mask, mask_stride, table, table_stride, pages, positions, window,
    mass_rows, span_stride, scale, softcap, heads, group, accumulate,
    SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    blocks = tl.cdiv(keys, BLOCK_N)
    head = (program % heads).to(tl.int64)  # A group's heads run together, and share their keys in the L2 cache.
    first_slot = program // heads % blocks * BLOCK_N
    line = program // heads // blocks

    segment, start, begin, end = _span_of(line, mass_rows, span_stride, row_starts, segments, rows)
    batch, prefix = _prefix_of(segment, sequence, prefix_len, batches, keys)
    end = tl.where(first_slot < prefix, end, 0)
    slot = first_slot + tl.arange(0, BLOCK_N)
    wanted, mask_offset = (slot < prefix) & (begin < end), segment.to(tl.int64) * mask_stride
    live, page, place = locate(slot, wanted, batch, key_mask, mask_offset, table, table_stride, pages, PAGE)
    k_offset = page * k_strides[0] + head // group * k_strides[1] + place * k_strides[2]
    block = widen(load_vectors(k_cache, k_offset, live, k_strides[3], SIZE, BLOCK_D), q.dtype.element_ty)

    q += head * q_strides[1]
    added = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for done in steps(0, end - begin, BLOCK_M):  # From zero, as in `attend_keys`.
        row = begin + done + tl.arange(0, BLOCK_M)
        real = row < end
        queries = load_vectors(q, row.to(tl.int64) * q_strides[0], real, q_strides[2], SIZE, BLOCK_D)
        p, counts = probabilities(block, queries, lse + row.to(tl.int64) * heads + head, real, scale, softcap)
        visible = live[:, None] & counts[None, :]
        if window is not None:
            position = prefix + row - start if positions is None else position_of(row, real, positions, 0)
            visible &= slot[:, None] >= horizon_of(position, real, window)[None, :]
        added += tl.where(visible, p, 0.0)

    mass += line.to(tl.int64) * mass_line_stride + head * mass_head_stride + slot.to(tl.int64) * mass_key_stride
    before = tl.load(mass, (slot < keys) & (accumulate != 0), 0.0)
    tl.store(mass, before + tl.sum(added, 1), slot < keys)


def _own_strides(x: Tensor) -> tuple[int, ...]:
    """The rows' own keys or values [T, Hkv, D] as a cache: by (first row, head, row, element)."""
    row, head, element = x.stride()
    return row, head, row, element


def _add_mass(
    q: Tensor, k_cache: Tensor, lse: Tensor, mass: Tensor, described: tuple[Any, ...], o: PackedOptions
) -> None:
    _, heads, size = q.shape
    kv_heads, keys = key_shape(k_cache, o.block_table)
    per_head = mass if mass.dim() == 3 else mass.new_empty(mass.shape[0], heads, keys)
    blocks, stages = mass_tiles(chip(q.device), size, q.element_size())
    launch(
        _packed_mass, mass.shape[0] * heads * cdiv(keys, blocks[1]),
        q, as_stored(k_cache), lse, q.stride(), cache_strides(k_cache, o), per_head, *per_head.stride(),
        *described, *with_row_stride(o.mass_rows), o.scale, o.softcap,
        heads, heads // kv_heads, int(per_head is mass), size, page_size(k_cache, o), *blocks, num_stages=stages,
    )  # fmt: skip
    if per_head is not mass:
        mass.add_(per_head.sum(1))


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions
) -> tuple[Tensor, Tensor]:
    rows, heads, size = q.shape
    kv_heads, keys = key_shape(k_cache, o.block_table)
    group, segments, page = heads // kv_heads, o.sequence.shape[0], page_size(k_cache, o)
    # The tiles suit the longest segment. There are at least as many as the rows fill, and one for each segment.
    longest = rows if o.max_rows is None else min(max(o.max_rows, cdiv(rows, segments)), rows)
    elaborate = o.softcap is not None or o.window is not None
    plan = plan_tiles(
        chip(q.device), kv_heads * (rows // longest), longest * group, size, q.element_size(), page is not None,
        elaborate, kv_heads * min(segments, rows),
    )  # fmt: skip
    tiles, splits = rows * group // plan.blocks[0] + segments + 2, plan.splits(keys + longest)

    out = part_out = q.new_empty(rows, heads, size)
    lse = part_lse = q.new_empty(rows, heads, dtype=torch.float32)
    if plan.most_splits > 1:
        part_out, part_lse = lse.new_empty(splits, rows, heads, size), lse.new_empty(splits, rows, heads)
    described = _segments(q, k_cache, o)
    launch(
        _packed_attention, kv_heads * splits * tiles,
        q, k, v, as_stored(k_cache), as_stored(v_cache), part_out, part_lse,
        q.stride(), _own_strides(k), _own_strides(v), cache_strides(k_cache, o), cache_strides(v_cache, o),
        *described, with_row_stride(o.row_mask)[0], o.scale, o.softcap, with_row_stride(o.sinks)[0],
        kv_heads, tiles, splits, group, size, page, *plan.blocks, num_warps=plan.warps, num_stages=plan.stages,
        maxnreg=255,  # Left to itself, ptxas spills to stay within 128, though shared memory limits the occupancy.
    )  # fmt: skip
    if plan.most_splits > 1:  # To the merge, each row is a sequence with one query.
        merge(part_out, part_lse, out[:, None], lse, splits, plan.most_splits)
    if o.mass is not None:
        _add_mass(q, k_cache, lse, o.mass, described, o)
    return out, lse
