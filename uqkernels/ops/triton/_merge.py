"""The second step of attention: combine the shares of the keys, and turn the kept scores into mass.

One launch holds two kinds of program. The first kind weighs each share's output by its log-sum-exp. The
second owns a block of keys, and sums `exp(score - lse)` over the rows in a fixed order. Each works out the
rows' log-sum-exp for itself, so that no program waits for another.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import AttentionOptions
from uqkernels.ops.triton._keys import filled_length, first_seen, last_seen, window_of
from uqkernels.ops.triton._launch import Launch, cdiv, launch, power_of_two, with_row_stride
from uqkernels.ops.triton._math import exp, finite_or_zero, narrow, steps

MAX_SPLITS = 128
_TILE = 2048  # values that a program holds: 16 a thread


@triton.jit
def _weigh_shares(part_lse, index, real, all_rows, splits, SPLITS: tl.constexpr):
    """For the rows at `index`: each share's weight [SPLITS, rows], the weights' sum, and the log-sum-exp."""
    split = tl.arange(0, SPLITS)[:, None]
    parts = tl.load(part_lse + split * all_rows + index[None, :], (split < splits) & real[None, :], float("-inf"))
    shift = finite_or_zero(tl.max(parts, 0))
    weights = exp(parts - shift[None, :])
    total = tl.sum(weights, 0)
    return weights, total, shift + tl.log(total)


@triton.jit
def _merge_outputs(
    program, part_out, part_lse, out, lse, all_rows, heads, rows, splits,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    pieces: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    vector = program // pieces * ROWS + tl.arange(0, ROWS)  # in the order [B, Q, H]
    real = vector < all_rows
    element = program % pieces * WIDTH + tl.arange(0, WIDTH)[None, :]
    offset = vector[:, None].to(tl.int64) * SIZE + element
    wanted = real[:, None] & (element < SIZE)
    split = tl.arange(0, SPLITS)[:, None, None]
    parts = tl.load(part_out + split * all_rows * SIZE + offset[None], (split < splits) & wanted[None], 0.0)

    index = (vector // heads // rows * heads + vector % heads) * rows + vector // heads % rows  # [B, H, Q]
    weights, total, merged_lse = _weigh_shares(part_lse, index, real, all_rows, splits, SPLITS)
    merged = tl.sum(parts * weights[:, :, None], 0) / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + offset, narrow(merged, out.dtype.element_ty), wanted)
    tl.store(lse + index, merged_lse, real & (program % pieces == 0))


@triton.jit(
    do_not_specialize=[
        "mass", "mass_batch_stride", "mass_head_stride", "mass_key_stride", "row_weight", "weight_stride",
        "kv_len", "positions", "window", "batches", "heads", "mass_heads", "rows", "keys", "splits",
        "output_programs",
    ]
)  # fmt: skip
def _merge(
    part_lse, part_out, out, lse, scores, mass, mass_batch_stride, mass_head_stride, mass_key_stride,
    row_weight, weight_stride, kv_len, positions, window,
    batches, heads, mass_heads, rows, keys, splits, output_programs,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    all_rows = batches.to(tl.int64) * heads * rows
    if program < output_programs:
        if SPLITS > 1:
            _merge_outputs(
                program,
                part_out,
                part_lse,
                out,
                lse,
                all_rows,
                heads,
                rows,
                splits,
                SIZE,
                SPLITS,
                ROWS,
                WIDTH,
            )
    elif scores is not None:
        program -= output_programs
        blocks = tl.cdiv(keys, BLOCK_N)
        slot = program % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
        mass_head = (program // blocks % mass_heads).to(tl.int64)
        batch = (program // blocks // mass_heads).to(tl.int64)
        length = filled_length(kv_len, batch, keys)
        scored = (slot >= first_seen(last_seen(0, rows, length, 1), window, positions)) & (slot < length)
        owned = mass + batch * mass_batch_stride + mass_head * mass_head_stride
        owned += slot.to(tl.int64) * mass_key_stride
        before = tl.load(owned, scored, 0.0)

        summed = heads // mass_heads * rows
        added = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in steps(0, summed, BLOCK_M):
            row = start + tl.arange(0, BLOCK_M)
            real = row < summed
            index = (batch * mass_heads + mass_head) * summed + row
            wanted = real[:, None] & scored[None, :]
            block = tl.load(scores + index[:, None] * keys + slot[None, :], wanted, float("-inf"))
            _, _, row_lse = _weigh_shares(part_lse, index, real, all_rows, splits, SPLITS)
            p = exp(block - row_lse[:, None])
            counts = block != float("-inf")
            if row_weight is not None:
                weight = tl.load(row_weight + batch * weight_stride + row % rows, real, 0.0)[:, None]
                p *= weight
                counts &= weight != 0
            added += tl.where(counts, p, 0.0)
        tl.store(owned, before + tl.sum(added, 0), scored)


@functools.cache
def _tiles(size: int, most_splits: int, one_row: bool) -> tuple[int, int, int, int, int]:
    """SPLITS, ROWS, WIDTH, BLOCK_M and BLOCK_N."""
    splits = power_of_two(most_splits)
    width = min(power_of_two(size), _TILE // splits)
    block_m, block_n = (1, 256) if one_row else (32, 32)
    return splits, min(16, _TILE // splits // width), width, block_m, block_n


def merge(
    part_out: Tensor,
    part_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    splits: int,
    most_splits: int,
    scores: Tensor | None = None,
    o: AttentionOptions | None = None,
) -> Launch:
    """Combine the parts into `out` [B, Q, H, D] and `lse` [B, H, Q], and add the kept `scores` to `o.mass`.

    With `most_splits` 1 the parts are `out` and `lse` themselves, and only the mass is left to do.
    """
    batch, rows, heads, size = out.shape
    for_mass: tuple[Any, ...] = (None, 0, 0, 0, None, 0, None, None, None)
    mass_heads, keys = 1, 0
    if scores is not None and o is not None and o.mass is not None:
        strides, keys = o.mass.stride(), scores.shape[-1]
        mass_heads = heads if len(strides) == 3 else 1
        for_mass = (
            o.mass, strides[0], strides[-2], strides[-1], *with_row_stride(o.row_weight),
            with_row_stride(o.kv_len)[0], None if o.window is None else o.positions, window_of(o),
        )  # fmt: skip
    tiles = _tiles(size, most_splits, heads * rows == mass_heads)
    _, tile_rows, width, _, block_n = tiles
    output_programs = cdiv(batch * rows * heads, tile_rows) * cdiv(size, width) if most_splits > 1 else 0
    return launch(
        _merge, output_programs + batch * mass_heads * cdiv(keys, block_n),
        part_lse, part_out, out, lse, scores, *for_mass,
        batch, heads, mass_heads, rows, keys, splits, output_programs, size, *tiles, num_stages=1,
    )  # fmt: skip
