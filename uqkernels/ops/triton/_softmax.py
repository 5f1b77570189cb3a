"""The online softmax that `attention` and `packed_attention` share, and the choice of its tiles.

A program holds a tile of query rows and three running values for each row: the highest score so far (`peak`), the
sum of `exp(score - peak)` (`total`), and the values weighted by those exponentials (`weighted`).
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from uqkernels.ops.triton._keys import load_vectors, locate, position_of, to_scores, widen
from uqkernels.ops.triton._launch import Chip, cdiv, power_of_two
from uqkernels.ops.triton._math import dot, exp, finite_or_zero, narrow, steps
from uqkernels.ops.triton._merge import MAX_SPLITS


@triton.jit
def start_softmax(sinks, head, has_sink, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr):
    """`peak`, `total` and `weighted` before the first key. A sink counts as a key with no value."""
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head, has_sink, float("-inf"))
    return peak, tl.where(peak == peak, 1.0, peak), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)


@triton.jit
def attend_keys(
    peak, total, weighted, queries, own_slot, horizon, scale, softcap,
    k, v, k_strides, v_strides, batch, begin, end,
    key_mask, mask_offset, table, table_stride, pages, positions, positions_offset, kept_scores, real,
    SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Take the slots from `begin` to `end` of sequence `batch` into the running values, and return those.

    A row sees the keys up to its `own_slot`, and with a window only those from position `horizon` on. `k` and `v`
    point at one head. The offsets lead to slot 0 in `key_mask` and `positions`. `kept_scores`, if given, has a
    pointer for each row, where the scores of the `real` rows are stored by slot.
    """
    if horizon is not None:
        tile_horizon = tl.min(horizon)
    if kept_scores is not None:
        # Built from `slot` in the loop, these would change layout through shared memory at every step.
        column = tl.where(real[:, None], tl.arange(0, BLOCK_N)[None, :], 2**31 - 1)
        kept = kept_scores[:, None] + tl.arange(0, BLOCK_N)

    # Counted from zero, because Triton does not pipeline a loop whose first index comes from a reduction.
    for done in steps(0, end - begin, BLOCK_N):
        start = begin + done
        slot = start + tl.arange(0, BLOCK_N)
        inside = slot < end
        live, page, place = locate(slot, inside, batch, key_mask, mask_offset, table, table_stride, pages, PAGE)
        if horizon is not None:
            position = position_of(slot, inside, positions, positions_offset)
            live &= position >= tile_horizon
        block = load_vectors(k, page * k_strides[0] + place * k_strides[2], live, k_strides[3], SIZE, BLOCK_D)
        scores = to_scores(dot(queries, tl.trans(widen(block, queries.dtype))), scale, softcap)
        # A hidden key is moved past every row, so that each score needs only one comparison.
        visible = tl.where(live, slot, 2**31 - 1)[None, :] <= own_slot[:, None]
        if horizon is not None:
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
        weighted = dot(narrow(p, queries.dtype), widen(block, queries.dtype), weighted * decay[:, None])
    return peak, total, weighted


@triton.jit
def store_rows(peak, total, weighted, out, lse, real, SIZE: tl.constexpr, BLOCK_D: tl.constexpr):
    """Store the results of the `real` rows. `out` and `lse` have a pointer for each row."""
    tl.store(lse, peak + tl.log(total), real)
    weighted = tl.where(total[:, None] == 0, 0.0, weighted * (1.0 / total)[:, None])
    element = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out[:, None] + element, narrow(weighted, out.dtype.element_ty), real[:, None] & (element < SIZE))


class Plan(NamedTuple):
    """Everything that selects a compiled kernel. None of it depends on the number of keys."""

    blocks: tuple[int, int, int]  # rows, keys, elements
    warps: int
    stages: int
    programs: int  # for each share of the keys
    splits_to_fill: int  # one program for each multiprocessor
    most_splits: int  # two for each: a third would wait for shared memory

    def splits(self, keys: int) -> int:
        """How many shares to cut `keys` into: whole blocks if that fills the chip, and no fewer keys than rows."""
        block_m, block_n, _ = self.blocks
        return min(self.most_splits, max(cdiv(keys, block_n), min(self.splits_to_fill, cdiv(keys, block_m))))


@functools.lru_cache(maxsize=1024)
def plan_tiles(
    gpu: Chip, groups: int, folded_rows: int, size: int, itemsize: int, paged: bool, elaborate: bool, segments: int = 0
) -> Plan:
    """Choose the tiles for `groups` sets of keys, each with `folded_rows` rows that attend to it.

    `elaborate` says that a soft cap or positions take up registers. A packed call gives as `segments` its number
    of segments times key heads, since each of those needs a program however short it is.
    """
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
        # Before Hopper, each warp holds all of a 64-row tile's queries, which leaves the packed kernel no room.
        if segments and gpu.capability != 90 and (paged or elaborate) and (block_m, block_d) == (64, 128):
            block_m = 32
    stages = gpu.stages(2 * block_n * block_d * itemsize, block_m * (block_d * itemsize + block_n * 4), 3)
    if paged:  # Triton gives half of the pipeline's depth to the page numbers.
        stages = 2 * stages - 1
    programs = max(groups * cdiv(folded_rows, block_m), segments)
    most_splits = max(1, min(MAX_SPLITS, 2 * gpu.multiprocessors // programs))
    if most_splits > 32:  # The merge's tile is a power of two, and 66 splits would double it.
        most_splits = power_of_two(most_splits + 1) // 2
    fill = cdiv(gpu.multiprocessors, programs)
    return Plan((block_m, block_n, block_d), warps, stages, programs, fill, most_splits)
