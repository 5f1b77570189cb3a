"""The C++ kernels' wrapper: it allocates the results, and `csrc/` reads every input where it lies."""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from uqkernels.ops._options import AttentionOptions

# Imported after torch, so that it joins PyTorch's OpenMP threads and starts none of its own.
_C: Any
try:
    _C, _missing = importlib.import_module("uqkernels.ops._C"), ""
except ImportError as error:
    _C, _missing = None, f"the C++ extension is not available ({error})"

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def instruction_set() -> str | None:
    """The kernels in use ("avx512", "avx2", "neon" or "portable"), or None where they are not built."""
    return None if _C is None else _C.instruction_set


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"uqkernels: {_missing}, so the CPU runs the slower PyTorch reference. "
        "Install a C++17 compiler, then install uqkernels again.",
        RuntimeWarning,
        stacklevel=2,
    )


def unsupported(op: str, first: Tensor, *rest: object) -> str | None:
    if not first.is_cpu:
        return f"the tensors are on {first.device}"
    if _C is None:
        _warn_once()
        return _missing
    return None


def _attend(
    q: Tensor, k: Tensor, v: Tensor | None, out: Tensor | None, lse: Tensor, o: AttentionOptions
) -> None:
    _C.attention(
        q, k, v, out, lse, o.key_mask, o.kv_len, o.mass, o.row_weight, o.positions, o.sinks, o.block_table,
        o.scale, o.softcap or 0.0, o.causal, o.window or 0, _DTYPES[q.dtype], torch.get_num_threads(),
    )  # fmt: skip


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out, lse = q.new_empty((batch, rows, heads, size)), q.new_empty((batch, heads, rows), dtype=torch.float32)
    _attend(q, k, v, out, lse, o)
    return out.transpose(1, 2), lse


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    _attend(q, k, None, None, lse, o)


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    mask = eligible.new_empty(eligible.shape)
    _C.topk_mask(scores, eligible, mask, ratio, _DTYPES[scores.dtype], torch.get_num_threads())
    return mask


def _empty_stats(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    entropy = x.new_empty(x.shape[0], dtype=torch.float32)
    return entropy, torch.empty_like(entropy), torch.empty_like(entropy)


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    stats = _empty_stats(logits)
    _C.token_stats(logits, targets, *stats, _DTYPES[logits.dtype], torch.get_num_threads())
    return stats


def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    stats = _empty_stats(hidden)
    _C.linear_token_stats(
        hidden, weight, targets, bias, *stats, softcap or 0.0, _DTYPES[hidden.dtype], torch.get_num_threads()
    )
    return stats


def beam_rerank(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    batch, beams, _ = confidence.shape
    results = (
        confidence.new_empty(batch, dtype=torch.int64),
        confidence.new_empty(batch, dtype=torch.bool),
        confidence.new_empty((batch, beams), dtype=torch.float32),
    )
    _C.beam_rerank(
        confidence, span_ids, valid, *results,
        threshold, reduce == "mean", _DTYPES[confidence.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return results
