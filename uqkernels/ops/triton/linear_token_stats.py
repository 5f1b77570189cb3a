"""`token_stats` of `hidden @ weight.T`, as a matrix product whose tiles never leave the registers.

A program takes a tile of rows and every `splits`-th tile of the vocabulary, and folds each tile of logits
into an online softmax (`_entropy.py`). It stores four numbers a row, which a second launch joins. Programs
that run together take the same weights for different rows, so the weights cross the memory bus once.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops.triton._entropy import EMPTY, join_parts, rebase, store_part, terms
from uqkernels.ops.triton._launch import cdiv, chip, launch, with_row_stride
from uqkernels.ops.triton._math import dot, soft_cap, steps


@triton.jit(do_not_specialize=["targets", "rows", "vocabulary", "splits"])
def _linear_token_stats(
    hidden, weight, bias, targets, parts, hidden_strides, weight_strides, softcap,
    rows, vocabulary, depth, splits, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(rows, BLOCK_M)
    split = tl.program_id(0) // tiles
    row = (tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    real = row < rows
    inner = tl.arange(0, BLOCK_K)[None, :]
    target = tl.full([BLOCK_M], -1, tl.int32)
    if targets is not None:
        given = tl.load(targets + row, real, -1)
        target = tl.where((given >= 0) & (given < vocabulary), given, -1).to(tl.int32)
    picked = tl.where(target >= 0, 0.0, float("nan"))
    peak = tl.full([BLOCK_M], EMPTY, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    moment = tl.zeros([BLOCK_M], tl.float32)

    for first in steps(split * BLOCK_V, vocabulary, splits * BLOCK_V):
        token = first + tl.arange(0, BLOCK_V)
        known = token < vocabulary
        logits = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        for start in steps(0, depth, BLOCK_K):
            along = (start + inner).to(tl.int64)
            inside = start + inner < depth
            states = hidden + row[:, None] * hidden_strides[0] + along * hidden_strides[1]
            weights = weight + token[:, None].to(tl.int64) * weight_strides[0] + along * weight_strides[1]
            left = tl.load(states, real[:, None] & inside, 0.0)
            logits = dot(left, tl.trans(tl.load(weights, known[:, None] & inside, 0.0)), logits)
        if bias is not None:
            logits += tl.load(bias + token, known, 0.0).to(tl.float32)[None, :]
        if softcap is not None:
            logits = soft_cap(logits, softcap)
        logits = tl.where(known[None, :], logits, float("-inf"))

        if targets is not None:
            picked += tl.sum(tl.where(token[None, :] == target[:, None], logits, 0.0), 1)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total, moment = rebase(peak, total, moment, new_peak)
        peak = new_peak
        e, weighted = terms(logits, peak[:, None])
        total += tl.sum(e, 1)
        moment += tl.sum(weighted, 1)
    store_part(parts, row, split, splits, peak, total, moment, picked, real)


def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, depth = hidden.shape
    vocabulary = weight.shape[0]
    gpu = chip(hidden.device)
    if hidden.element_size() == 4:
        block_m, block_v, block_k, warps = 16 if rows <= 16 else 64, 128, 16, 8
    elif rows <= 64:
        # Only Hopper multiplies straight from shared memory; elsewhere four warps would spill.
        block_m, block_v, block_k = 16 if rows <= 16 else 64, 128, 64
        warps = 4 if rows <= 16 or gpu.capability == 90 else 8
    else:
        block_m, block_v, block_k, warps = 128, 128, 64, 8
    tiles = cdiv(rows, block_m)
    # Many short programs, so that the last wave is a small part of the whole.
    splits = min(cdiv(vocabulary, block_v), cdiv(16 * gpu.multiprocessors, tiles))
    parts = hidden.new_empty(rows, 4, splits, dtype=torch.float32)
    launch(
        _linear_token_stats, tiles * splits,
        hidden, weight, with_row_stride(bias)[0], with_row_stride(targets)[0], parts,
        hidden.stride(), weight.stride(), softcap, rows, vocabulary, depth, splits, block_m, block_v, block_k,
        num_warps=warps, num_stages=gpu.stages((block_m + block_v) * block_k * hidden.element_size(), 0, 3),
    )  # fmt: skip
    return join_parts(parts)
