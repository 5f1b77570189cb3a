"""Entropy, log-sum-exp and a target's log-probability from one read of the logits.

Each thread keeps an online softmax of its own (`_entropy.py`) over four 128-bit loads a step, so the loop has
no shuffle and no barrier, and little more than one exponential a logit. A row may start at any address: the
few logits before the first 16-byte boundary and after the last are read singly. When rows are too few to fill
the chip, each is cut into parts, which a second launch joins.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops.triton._entropy import (
    EMPTY,
    join_lanes,
    join_parts,
    new_stats,
    rebase,
    store_part,
    store_stats,
    terms,
)
from uqkernels.ops.triton._launch import cdiv, chip, launch, with_row_stride
from uqkernels.ops.triton._math import steps

_WARPS = 8
_LOADS = 4  # in flight, for each thread
_SMALLEST_PART = 1024


@triton.jit(do_not_specialize=["logits", "targets", "row_stride", "vocabulary", "splits"])
def _token_stats(
    logits, targets, parts, entropy, logprob, logsumexp, row_stride, stride, vocabulary, splits,
    LOADS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """WIDTH is the number of logits in 16 bytes, or 1 for a row that is not dense."""
    row = (tl.program_id(0) // splits).to(tl.int64)
    split = tl.program_id(0) % splits
    logits += row * row_stride
    lane = tl.arange(0, LANES)

    if WIDTH > 1:
        address = logits.to(tl.int64)
        skipped = -address & 15
        head = tl.minimum(skipped.to(tl.int32) // (16 // WIDTH), vocabulary)
        body = tl.multiple_of((address + skipped).to(logits.dtype), 16)
    else:
        head = 0
        body = logits
    vectors = (vocabulary - head) // WIDTH
    loose = tl.where(lane < head, lane, lane + vectors * WIDTH)
    x = tl.load(logits + loose, (loose < vocabulary) & (split == 0), float("-inf")).to(tl.float32)
    peak = tl.maximum(x, EMPTY)
    total, moment = terms(x, peak)

    share = tl.cdiv(tl.cdiv(vectors, splits), 32) * 32
    end = tl.minimum(vectors, split * share + share)
    for start in steps(split * share, end, LOADS * LANES):
        # Separate loads: as one block of three axes, Triton 3.6 spreads a lane's logits over several threads.
        blocks = ()
        for load in tl.static_range(LOADS):
            vector = (start + load * LANES + lane)[:, None]
            offset = (vector * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.int64) * stride
            block = tl.load(body + offset, vector < end, float("-inf")).to(tl.float32)
            blocks += (block,)  # type: ignore[assignment]
        new_peak = peak
        for load in tl.static_range(LOADS):
            new_peak = tl.maximum(new_peak, tl.max(blocks[load], 1))
        total, moment = rebase(peak, total, moment, new_peak)
        peak = new_peak
        for load in tl.static_range(LOADS):
            e, weighted = terms(blocks[load], peak[:, None])
            total += tl.sum(e, 1)
            moment += tl.sum(weighted, 1)
    top, row_total, row_moment = join_lanes(peak, total, moment)

    picked = tl.full([], float("nan"), tl.float32)
    if targets is not None:
        target = tl.load(targets + row)
        known = (target >= 0) & (target < vocabulary)
        picked = tl.where(known, tl.load(logits + target * stride, known, 0.0).to(tl.float32), picked)
    if parts is None:
        store_stats(entropy, logprob, logsumexp, row, top, row_total, row_moment, picked)
    else:
        store_part(parts, row, split, splits, top, row_total, row_moment, tl.where(split == 0, picked, 0.0), None)


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    row_stride, stride = logits.stride()
    # Four programs keep a multiprocessor's share of the bandwidth busy.
    splits = min(cdiv(4 * chip(logits.device).multiprocessors, rows), cdiv(vocabulary, _SMALLEST_PART))
    targets = with_row_stride(targets)[0]
    width = 16 // logits.element_size() if stride == 1 else 1
    sizes = (row_stride, stride, vocabulary, splits, _LOADS, 32 * _WARPS, width)
    if splits == 1:
        stats = new_stats(logits)
        launch(_token_stats, rows, logits, targets, None, *stats, *sizes, num_warps=_WARPS)
        return stats
    parts = logits.new_empty(rows, 4, splits, dtype=torch.float32)
    launch(_token_stats, rows * splits, logits, targets, parts, None, None, None, *sizes, num_warps=_WARPS)
    return join_parts(parts)
