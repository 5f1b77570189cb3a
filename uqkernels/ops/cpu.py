"""The `cpu` backend. This module allocates the results and calls the C++ in `csrc/`, which copies no input."""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from uqkernels.ops._options import AttentionOptions, PackedOptions

# Imported after torch, so that it joins PyTorch's OpenMP threads and starts none of its own.
_C: Any
try:
    _C, _missing = importlib.import_module("uqkernels.ops._C"), ""
except ImportError as error:
    _C, _missing = None, f"the C++ extension is not available ({error})"

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}

# The fused kernel reads all of `hidden` for every 48 tokens, which is cheap only while it stays in the cache.
_MOST_FUSED_ROWS = 512
_MOST_CACHED_VALUES = 1 << 20
_BLAS_TOKENS = 2048
# The numbers of rows for which `linear` replaces BLAS. With AVX-512 it is faster than MKL at 55, and slower at 287.
_LINEAR_ROWS: dict[str | None, range] = {"avx2": range(1, 513), "avx512": range(2, 161)}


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


def _attend(q: Tensor, k: Tensor, v: Tensor | None, out: Tensor | None, lse: Tensor, o: AttentionOptions) -> None:
    _C.attention(
        q, k, v, out, lse, o.key_mask, o.kv_len, o.mass, o.row_weight, o.positions, o.sinks, o.block_table,
        None, None, None, None, None, None,
        float(o.scale), float(o.softcap or 0), o.causal, o.window or 0,
        _DTYPES[q.dtype], _DTYPES[k.dtype], torch.get_num_threads(),
    )  # fmt: skip


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out = q.new_empty_strided((batch, heads, rows, size), (rows * heads * size, size, heads * size, 1))
    lse = q.new_empty((batch, heads, rows), dtype=torch.float32)
    _attend(q, k, v, out, lse, o)
    return out, lse


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    _attend(q, k, None, None, lse, o)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _C.attention(
        q, k_cache, v_cache, out, lse, o.key_mask, o.prefix_len, o.mass, None, o.positions, o.sinks, o.block_table,
        k, v, o.row_starts, o.sequence, o.row_mask, o.mass_rows,
        float(o.scale), float(o.softcap or 0), True, o.window or 0,
        _DTYPES[q.dtype], _DTYPES[k_cache.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return out, lse


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    mask = eligible.new_empty(eligible.shape)
    _C.topk_mask(scores, eligible, mask, float(ratio), _DTYPES[scores.dtype], torch.get_num_threads())
    return mask


def _empty_stats(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    entropy = x.new_empty(x.shape[0], dtype=torch.float32)
    return entropy, torch.empty_like(entropy), torch.empty_like(entropy)


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    stats = _empty_stats(logits)
    _C.token_stats(logits, targets, *stats, _DTYPES[logits.dtype], torch.get_num_threads())
    return stats


def _linear_token_stats_by_blas(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Let PyTorch multiply one slice of the vocabulary at a time, and join the slices by entropy's chain rule."""
    hidden = hidden.float()
    target_logit = hidden.new_full((len(hidden),), torch.nan)
    slices = []
    for first in range(0, len(weight), _BLAS_TOKENS):
        tokens = slice(first, first + _BLAS_TOKENS)
        # Not `linear` or `@`, which an enclosing autocast would round to 16 bits.
        logits = torch.mm(hidden, weight[tokens].float().T, out=hidden.new_empty(0))
        if bias is not None:
            logits += bias[tokens]
        if softcap is not None:
            logits.div_(softcap).tanh_().mul_(softcap)
        if targets is not None:
            inside = (targets - first).clamp(0, logits.shape[1] - 1)
            target_logit = logits.gather(1, inside[:, None])[:, 0].where(inside + first == targets, target_logit)
        slices.append(token_stats(logits, None))
    entropies, _, lses = (torch.stack(column, dim=1) for column in zip(*slices, strict=True))
    between, _, lse = token_stats(lses, None)
    within = (lses.softmax(1) * entropies).where(lses != -torch.inf, 0.0).sum(1)
    return between + within, target_logit - lse, lse


def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    if len(hidden) > _MOST_FUSED_ROWS:
        return _linear_token_stats_by_blas(hidden, weight, targets, bias, softcap)
    stats = _empty_stats(hidden)
    _C.linear_token_stats(
        hidden, weight, targets, bias, *stats, None, float(softcap or 0), _DTYPES[hidden.dtype], torch.get_num_threads()
    )
    return stats


def suits_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether to use `linear` for these tensors. It has been timed against BLAS only in float32 and on x86."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        x.shape[:-1].numel() in _LINEAR_ROWS.get(instruction_set(), ())
        and all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
        and weight.dim() == 2
        and weight.numel() > 0
        and weight.stride(1) == 1
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.numel() <= _MOST_CACHED_VALUES
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A faster `F.linear` for few rows. It reads the weight in place, where BLAS repacks it at every call."""
    rows = x.reshape(-1, x.shape[-1])
    product = rows.new_empty(len(rows), len(weight))
    _C.linear_token_stats(rows, weight, None, bias, None, None, None, product, 0.0, 0, torch.get_num_threads())
    return product.view(*x.shape[:-1], len(weight))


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
        float(threshold), reduce == "mean", _DTYPES[confidence.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return results
