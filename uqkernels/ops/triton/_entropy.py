"""The online softmax behind both entropy kernels, and the step that joins the parts of a split row.

A set of logits x is summed up by three numbers: `peak`, their maximum; `total`, the sum of `exp(x - peak)`;
and `moment`, the sum of `(x - peak) * exp(x - peak)`. The entropy is `log(total) - moment / total`, in which
neither term is negative, so nothing cancels.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops.triton._launch import launch
from uqkernels.ops.triton._math import exp, steps

# The peak of no logits. It is finite so that a logit of -inf never meets another in a subtraction.
EMPTY = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def terms(x, peak):
    """What `x` adds to the total and to the moment. The bound keeps -inf from multiplying its own zero."""
    gap = x - peak
    e = exp(gap)
    return e, e * tl.maximum(gap, -1e4)


@triton.jit
def rebase(peak, total, moment, new_peak):
    decay, shifted = terms(peak, new_peak)
    return total * decay, moment * decay + total * shifted


@triton.jit
def join_lanes(peak, total, moment):
    top = tl.max(peak)
    total, moment = rebase(peak, total, moment, top)
    return top, tl.sum(total), tl.sum(moment)


@triton.jit
def store_part(parts, row, split, splits, peak, total, moment, picked, wanted):
    """parts is [rows, 4, splits]. The `picked` of a row's parts add up to its target's logit, or to NaN."""
    parts += row * 4 * splits + split
    tl.store(parts, peak, wanted)
    tl.store(parts + splits, total, wanted)
    tl.store(parts + 2 * splits, moment, wanted)
    tl.store(parts + 3 * splits, picked, wanted)


@triton.jit
def store_stats(entropy, logprob, logsumexp, row, peak, total, moment, picked):
    log_total = tl.log(total)
    tl.store(entropy + row, log_total - moment / total)
    tl.store(logprob + row, picked - peak - log_total)
    tl.store(logsumexp + row, tl.where(peak == float("inf"), peak, peak + log_total))


@triton.jit(do_not_specialize=["splits"])
def _join_parts(parts, entropy, logprob, logsumexp, splits, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full([LANES], EMPTY, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    moment = tl.zeros([LANES], tl.float32)
    picked = tl.zeros([LANES], tl.float32)
    for start in steps(0, splits, LANES):
        split = start + tl.arange(0, LANES)
        real = split < splits
        part = parts + row * 4 * splits + split
        part_peak = tl.load(part, real, EMPTY)
        new_peak = tl.maximum(peak, part_peak)
        total, moment = rebase(peak, total, moment, new_peak)
        more, more_moment = rebase(
            part_peak, tl.load(part + splits, real, 0.0), tl.load(part + 2 * splits, real, 0.0), new_peak
        )
        peak = new_peak
        total += more
        moment += more_moment
        picked += tl.load(part + 3 * splits, real, 0.0)
    top, row_total, row_moment = join_lanes(peak, total, moment)
    store_stats(entropy, logprob, logsumexp, row, top, row_total, row_moment, tl.sum(picked))


def new_stats(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    entropy = rows.new_empty(rows.shape[0], dtype=torch.float32)
    return entropy, torch.empty_like(entropy), torch.empty_like(entropy)


def join_parts(parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    stats = new_stats(parts)
    launch(_join_parts, parts.shape[0], parts, *stats, parts.shape[2], 256, num_warps=8)
    return stats
