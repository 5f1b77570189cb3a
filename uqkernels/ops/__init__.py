"""Tensors in, tensors out. `reference.py` defines each op, and `docs/ops.md` lists the arguments.

Every op takes `backend=None | "reference" | "cpu" | "triton"`. None picks the fastest that supports the
arguments; a named backend runs or raises. Ops accept float32, bfloat16 and float16 in any stride,
accumulate in float32, never wait for the device, and have no backward.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _library
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._options import AttentionOptions

__all__ = [
    "Reranked",
    "TokenStats",
    "attention",
    "attention_mass",
    "beam_rerank",
    "linear_token_stats",
    "token_stats",
    "topk_mask",
]


class TokenStats(NamedTuple):
    """float32, one value per row, in nats. `logprob` is None when no targets were given."""

    entropy: Tensor
    logprob: Tensor | None
    logsumexp: Tensor


class Reranked(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # int64 [B]: the first beam that passes, or 0
    accepted: Tensor  # bool [B]: whether any passed
    beam_confidence: Tensor  # float32 [B, beams]: the lowest span's, or +inf with no span


def _constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _float32(x: Tensor | None) -> Tensor | None:
    return None if x is None else _constant(x).float()


def _integers(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must be int32 or int64, not {x.dtype}")
    return x.to(dtype)


def _scale(q: Tensor, scale: float | None) -> float:
    if scale is not None:
        return scale
    return max(q.shape[-1], 1) ** -0.5 if q.dim() else 1.0


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | None = None,
    kv_len: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    mass: Tensor | None = None,
    row_weight: Tensor | None = None,
    return_lse: bool = False,
    window: int | None = None,
    positions: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attention with key knockout, which can also add each key's probability to `mass`.

    Args:
        q: [B, H, Q, D].
        k, v: [B, Hkv, N, D], with H a multiple of Hkv; [pages, page_size, Hkv, D] with `block_table`.
        key_mask: bool [B, N], True where a key is visible. What a hidden key holds has no effect.
        kv_len: int32 [B], N by default. Later slots are never read.
        causal: row i sits in slot `kv_len - Q + i` and sees the keys up to it.
        scale: multiplies the scores; `D ** -0.5` by default.
        mass: float32 [B, N] (summed over heads) or [B, H, N], added to in place.
        row_weight: [B, Q], each row's weight in `mass`. A row of weight 0 adds nothing, even NaN.
        return_lse: also return the log-sum-exp, float32 [B, H, Q].
        window: a row sees only the keys fewer than this many positions behind its own.
        positions: int32 [B, N], each slot's position for `window`, where tokens were left out.
        softcap: scores become `softcap * tanh(score / softcap)`, after `scale`.
        sinks: [H], one more logit per head, which counts in `lse` and never in `mass`.
        block_table: int32 [B, blocks], the pages of each sequence. N is then `blocks * page_size`.

    Returns:
        `out` [B, H, Q, D], or `(out, lse)`. A row that sees no key gives zeros and an `lse` of -inf.
    """
    check_name(backend)
    options = AttentionOptions(
        _scale(q, scale), causal, key_mask, kv_len, mass, _float32(row_weight),
        window, positions, softcap, _float32(sinks), block_table,
    )  # fmt: skip
    out, lse = _library.attention(backend, _constant(q), _constant(k), _constant(v), *options)
    return (out, lse) if return_lse else out


def attention_mass(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    mass: Tensor,
    *,
    key_mask: Tensor | None = None,
    kv_len: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    row_weight: Tensor | None = None,
    window: int | None = None,
    positions: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Add to `mass` what `attention` would, from the `lse` [B, H, Q] of any attention kernel.

    A row whose `lse` is infinite, of either sign, adds nothing. `lse` already counts the `sinks`.
    """
    check_name(backend)
    options = AttentionOptions(
        _scale(q, scale), causal, key_mask, kv_len, mass, _float32(row_weight),
        window, positions, softcap, _float32(sinks), block_table,
    )  # fmt: skip
    _library.attention_mass(backend, _constant(q), _constant(k), _constant(lse), *options)


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float, *, backend: str | None = None) -> Tensor:
    """bool [B, N], True on the `max(1, int(n * ratio))` highest of each row's n eligible scores.

    None is chosen when n or `ratio` is 0. A tie goes to the lower index, and NaN ranks last.
    """
    check_name(backend)
    return _library.topk_mask(backend, _constant(scores), eligible, ratio)


def _as_rows(name: str, x: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if x.dim() == 0:
        raise InputError(f"{name} must have at least one dimension")
    rows = _constant(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if targets is None:
        return rows, None
    if targets.shape != x.shape[:-1]:
        raise InputError(f"targets must have shape {list(x.shape[:-1])}, not {list(targets.shape)}")
    return rows, _integers("targets", targets, torch.int64).reshape(-1)


def _as_stats(values: tuple[Tensor, ...], shape: torch.Size, targets: Tensor | None) -> TokenStats:
    entropy, logprob, logsumexp = values
    return TokenStats(entropy.view(shape), None if targets is None else logprob.view(shape), logsumexp.view(shape))


def token_stats(logits: Tensor, targets: Tensor | None = None, *, backend: str | None = None) -> TokenStats:
    """Entropy, the targets' log-probability and the log-sum-exp of `logits` [..., V], from one read.

    A logit of -inf is a probability of zero. A target outside the vocabulary gives a NaN `logprob`.
    """
    check_name(backend)
    values = _library.token_stats(backend, *_as_rows("logits", logits, targets))
    return _as_stats(values, logits.shape[:-1], targets)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> TokenStats:
    """`token_stats` of `hidden` [..., K] @ `weight` [V, K].T + `bias`, without storing the logits."""
    check_name(backend)
    rows, flat_targets = _as_rows("hidden", hidden, targets)
    bias = None if bias is None else _constant(bias)
    values = _library.linear_token_stats(backend, rows, _constant(weight), flat_targets, bias, softcap)
    return _as_stats(values, hidden.shape[:-1], targets)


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

    Args:
        confidence: [B, beams, T], best beam first. NaN inside a span never passes.
        span_ids: integers [B, beams, T]: -1 outside a concept; a span is a run of one other number.
        reduce: "min" or "mean", over a span's tokens.
        valid: bool [B, beams], False on padding beams.
    """
    check_name(backend)
    spans = _integers("span_ids", span_ids, torch.int32)
    return Reranked(*_library.beam_rerank(backend, _constant(confidence), spans, threshold, reduce, valid))
