"""Span reduction, threshold and choice of beam, in one launch.

One warp serves a batch item, with a thread for each beam. The thread walks its tokens in order, eight loads
at a time, and closes a span where the id changes, so a mean is summed as it is written. The lowest passing
beam is then one reduction across the warp.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops.triton._launch import launch, with_row_stride
from uqkernels.ops.triton._math import steps


@triton.jit(
    do_not_specialize=[
        "confidence", "span_ids", "valid", "batch_stride", "beam_stride", "stride", "ids_batch_stride",
        "ids_beam_stride", "ids_stride", "valid_stride", "beams", "length",
    ]
)  # fmt: skip
def _beam_rerank(
    confidence, span_ids, valid, valid_stride, index, accepted, beam_confidence,
    batch_stride, beam_stride, stride, ids_batch_stride, ids_beam_stride, ids_stride,
    threshold, beams, length, MEAN: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(0).to(tl.int64)
    best = beams
    for first in steps(0, beams, 32):
        beam = first + tl.arange(0, 32)
        real = beam < beams
        values = confidence + batch * batch_stride + beam.to(tl.int64) * beam_stride
        ids = span_ids + batch * ids_batch_stride + beam.to(tl.int64) * ids_beam_stride
        lowest = tl.full([32], float("inf"), tl.float32)
        span = tl.full([32], -1, tl.int32)
        total = tl.zeros([32], tl.float32)
        count = tl.zeros([32], tl.float32)
        for start in steps(0, length + 1, 8):  # One past the end, to close the last span.
            for step in tl.static_range(8):
                inside = real & (start + step < length)
                value = tl.load(values, inside, 0.0).to(tl.float32)
                next_span = tl.load(ids, inside, -1)
                values += stride
                ids += ids_stride
                if MEAN:
                    goes_on = next_span == span
                    # Rounded exactly, or a mean that equals the threshold could fall short of it.
                    mean = tl.div_rn(total, tl.maximum(count, 1.0))
                    result = tl.where(goes_on | (span < 0), float("inf"), mean)
                    total = tl.where(goes_on, total + value, value)
                    count = tl.where(goes_on, count + 1.0, 1.0)
                    span = next_span
                else:
                    result = tl.where(next_span < 0, float("inf"), value)
                lowest = tl.minimum(lowest, result, propagate_nan=tl.PropagateNan.ALL)
        tl.store(beam_confidence + batch * beams + beam, lowest, real)
        passes = real & (lowest >= tl.full([], threshold, tl.float32))
        if valid is not None:
            passes &= tl.load(valid + batch * valid_stride + beam, real, 0) != 0
        best = tl.minimum(best, tl.min(tl.where(passes, beam, beams)))
    tl.store(index + batch, tl.where(best < beams, best, 0).to(tl.int64))
    tl.store(accepted + batch, best < beams)


def beam_rerank(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    batch, beams, length = confidence.shape
    outputs = (
        confidence.new_empty(batch, dtype=torch.int64),
        confidence.new_empty(batch, dtype=torch.bool),
        confidence.new_empty(batch, beams, dtype=torch.float32),
    )
    launch(
        _beam_rerank, batch,
        confidence, span_ids, *with_row_stride(valid), *outputs, *confidence.stride(), *span_ids.stride(),
        float(threshold), beams, length, reduce == "mean", num_warps=1,
    )  # fmt: skip
    return outputs
