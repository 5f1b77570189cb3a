"""`beam_rerank`: TLC's choice among the beams of a search."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, inf

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import as_integers, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._reference import Examples, Random


class Reranked(NamedTuple):
    """The beam that `beam_rerank` chose for each batch item."""

    index: Tensor  # type: ignore[assignment]  # int64 [B]: the first beam that passes, or 0
    accepted: Tensor  # bool [B]: whether any beam passed
    beam_confidence: Tensor  # float32 [B, beams]: the confidence of each beam's weakest span, or +inf


def beam_rerank(
    confidence: Tensor,
    span_ids: Tensor,
    threshold: float,
    reduce: str = "min",
    *,
    valid: Tensor | None = None,
    backend: str | None = None,
) -> Reranked:
    """Choose the first beam whose concept spans are all at or above `threshold`, compared in float32.

    A concept span is a run of tokens that names something, such as an object in a caption.

    Args:
        confidence: [B, beams, T], for each token, with the best beam first. NaN inside a span never passes.
        span_ids: integers [B, beams, T]: -1 outside a concept. Each run of another number is one span.
        reduce: "min" or "mean": how a span's confidence follows from its tokens'.
        valid: bool [B, beams], False on padding beams.
    """
    if chosen := _library.direct("try_beam_rerank", backend, confidence, span_ids, threshold, reduce, valid):
        return Reranked(*chosen)
    check_name(backend)
    spans = as_integers("span_ids", span_ids, torch.int32)
    return Reranked(*operator(backend, constant(confidence), spans, threshold, reduce, valid))


def check(confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None) -> None:
    _checks.leading("confidence", confidence, "B", "beams", "T")
    _checks.matches("span_ids", span_ids, confidence, torch.int32, confidence.shape)
    _checks.matches("valid", valid, confidence, torch.bool, confidence.shape[:2])
    if reduce not in ("min", "mean"):
        raise InputError(f"reduce must be 'min' or 'mean', not {reduce!r}")
    if confidence.shape[1] == 0:
        raise InputError("there must be at least one beam")
    if math.isnan(threshold):
        raise InputError("the threshold is NaN")


def outputs(backend: str | None, confidence: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, beams = confidence.shape[:2]
    return (
        confidence.new_empty(batch, dtype=torch.int64),
        confidence.new_empty(batch, dtype=torch.bool),
        confidence.new_empty(batch, beams, dtype=torch.float32),
    )


@_library.operator(
    "(str? backend, Tensor confidence, Tensor span_ids, float threshold, str reduce, Tensor? valid)"
    " -> (Tensor, Tensor, Tensor)",
    outputs,
)
def operator(backend: str | None, confidence: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    check(confidence, *rest)
    if len(confidence) == 0:
        return outputs(backend, confidence)
    return _dispatch.run("beam_rerank", backend, confidence, *rest)


def reference(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """[B, beams, T] -> index int64 [B], accepted bool [B], beam_confidence float32 [B, beams]."""
    inside = span_ids >= 0
    value = torch.where(inside, confidence.float(), inf)
    if reduce == "mean":
        span = (span_ids != span_ids.roll(1, -1)).cumsum(-1)
        same = span[..., None] == span[..., None, :]
        value = torch.where(same, value[..., None, :], 0.0).sum(-1) / same.sum(-1)
    beam_confidence = F.pad(value, (0, 1), value=inf).amin(-1)
    passes = beam_confidence >= threshold
    if valid is not None:
        passes = passes & valid
    return passes.int().argmax(-1), passes.any(-1), beam_confidence


def cpu(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    results = outputs(None, confidence)
    _extension.kernels.beam_rerank(
        confidence, span_ids, valid, *results,
        float(threshold), reduce == "mean", DTYPES[confidence.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return results


def examples(random: Random) -> Examples:
    confidence = random(2, 5, 12)
    spans = (torch.arange(12, device=confidence.device) // 3 - 1).expand(2, 5, 12)
    yield "beam_rerank", lambda backend: beam_rerank(confidence, spans, -0.5, "mean", backend=backend)
