"""Marks each row's highest scores by radix selection, in one launch and with no sort.

Scores map to unsigned integers in the same order. Eight passes, each a histogram of the next four bits, find
the lowest score to mark and how many of the scores equal to it are marked. A last pass writes the mask, and takes
those from the left. The first histogram also counts the eligible scores, so the host never learns the count.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops.triton._launch import launch, with_row_stride
from uqkernels.ops.triton._math import steps


@triton.jit
def _load_ranks(scores, stride, eligible, index, length):
    """uint32 in the scores' order, with NaN lowest and both zeros alike; and which entries are eligible."""
    inside = index < length
    x = tl.load(scores + index.to(tl.int64) * stride, inside, 0.0).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    signed = tl.where(magnitude > 0x7F800000, -0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))
    return signed.to(tl.uint32, bitcast=True) ^ 0x80000000, tl.load(eligible + index, inside, 0) != 0


@triton.jit(do_not_specialize=["scores", "eligible", "row_stride", "eligible_stride", "length"])
def _topk_mask(
    scores,
    eligible,
    core,
    row_stride,
    stride,
    eligible_stride,
    length,
    ratio: tl.float64,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    scores += row * row_stride
    eligible += row * eligible_stride
    fraction = tl.full([], ratio, tl.float64)
    bins = tl.arange(0, 32)  # One for each digit, and the upper half for what is out of the running.
    cut = tl.zeros([], tl.uint32)  # the leading digits of the lowest rank in the core
    wanted = 0  # how many of the ranks that begin with `cut` belong to the core

    for digit in steps(0, 8):
        shift = tl.full([], 28 - 4 * digit, tl.uint32)
        counts = tl.zeros([32], tl.int32)
        for start in steps(0, length, BLOCK):
            rank, running = _load_ranks(scores, stride, eligible, start + tl.arange(0, BLOCK), length)
            leading = rank >> shift
            running &= leading >> 4 == cut
            counts += tl.histogram(tl.where(running, (leading & 15).to(tl.int32), 16), 32)
        counts = tl.where(bins < 16, counts, 0)
        candidates = tl.sum(counts)
        size = tl.maximum((candidates.to(tl.float64) * fraction).to(tl.int32), (fraction > 0).to(tl.int32))
        wanted = tl.where(digit == 0, size, wanted)
        at_least = candidates - tl.cumsum(counts, 0) + counts
        chosen = tl.max(tl.where((at_least >= wanted) & (bins < 16), bins, 0))
        wanted -= tl.sum(tl.where(bins > chosen, counts, 0))
        cut = (cut << 4) | chosen.to(tl.uint32)

    for start in steps(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        rank, running = _load_ranks(scores, stride, eligible, index, length)
        tied = (running & (rank == cut)).to(tl.int32)
        admitted = (tied != 0) & (tl.cumsum(tied, 0) <= wanted)
        tl.store(core + row * length + index, (running & (rank > cut)) | admitted, index < length)
        wanted -= tl.sum(tied)


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    rows, length = scores.shape
    core = scores.new_empty(rows, length, dtype=torch.bool)
    dense, eligible_stride = with_row_stride(eligible)
    launch(
        _topk_mask, rows, scores, dense, core, *scores.stride(), eligible_stride, length, float(ratio), 4096,
        num_warps=16,
    )  # fmt: skip
    return core
