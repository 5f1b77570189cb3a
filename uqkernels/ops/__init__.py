"""The fused kernels, as functions from tensors to tensors that know nothing of models.

    mass = torch.zeros(batch, keys)
    out = ops.attention(q, k, v, mass=mass)  # also adds up the attention that each key received

Every op takes `backend="reference"`, `"cpu"` or `"triton"`. The default, None, picks the fastest backend that
supports the arguments, and a named backend either runs or raises `UnsupportedError`. Ops accept float32, bfloat16
and float16 with any strides, accumulate in float32, never wait for the device, and have no backward pass.

`reference.py` defines each op in plain PyTorch, and `docs/ops.md` has examples.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops import _library
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._options import AttentionOptions, LinearOptions, PackedOptions

__all__ = [
    "Reranked",
    "TokenStats",
    "attention",
    "attention_mass",
    "beam_rerank",
    "linear",
    "linear_token_stats",
    "packed_attention",
    "token_stats",
    "topk_mask",
]


class TokenStats(NamedTuple):
    """Statistics of each row's softmax, as float32 and in nats. `logprob` is None when no targets were given."""

    entropy: Tensor
    logprob: Tensor | None
    logsumexp: Tensor


class Reranked(NamedTuple):
    """The beam that `beam_rerank` chose for each batch item."""

    index: Tensor  # type: ignore[assignment]  # int64 [B]: the first beam that passes, or 0
    accepted: Tensor  # bool [B]: whether any beam passed
    beam_confidence: Tensor  # float32 [B, beams]: the confidence of each beam's weakest span, or +inf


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
    """Attention that can hide keys, and can add up the probability that each key receives (its mass).

    A row is one query token, and a slot is one place in the key-value cache.

    Args:
        q: [B, H, Q, D].
        k, v: [B, Hkv, N, D], with H a multiple of Hkv, or [pages, page_size, Hkv, D] with `block_table`.
        key_mask: bool [B, N], True where a key is visible. What a hidden key holds has no effect.
        kv_len: int32 [B], how many slots are filled; N by default. Later slots are never read.
        causal: row i sits in slot `kv_len - Q + i` and sees the keys up to it.
        scale: multiplies the scores; `D ** -0.5` by default.
        mass: float32 [B, N] (summed over heads) or [B, H, N]. Each key's probability, summed over the rows,
            is added to it in place.
        row_weight: [B, Q], each row's weight in `mass`. A row of weight 0 adds nothing, even if it holds NaN.
        return_lse: also return the log-sum-exp, float32 [B, H, Q].
        window: a row sees only the keys fewer than this many positions behind its own.
        positions: int32 [B, N], each slot's position for `window`, for a cache from which tokens were left out.
        softcap: scores become `softcap * tanh(score / softcap)`, after `scale`.
        sinks: [H], one more logit per head, which counts in `lse` and never in `mass`.
        block_table: int32 [B, blocks], the pages of each sequence. N is then `blocks * page_size`.

    Returns:
        `out` [B, H, Q, D], or `(out, lse)`. A row that sees no key gives zeros and an `lse` of -inf.
    """
    if kernels := _library.direct(backend, q):
        result = kernels.try_attention(
            q, k, v, key_mask, kv_len, causal, scale, mass, row_weight, return_lse,
            window, positions, softcap, sinks, block_table,
        )  # fmt: skip
        if result is not None:
            return result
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
    """Add each key's probability to `mass`, given the log-sum-exp `lse` [B, H, Q] from any attention kernel.

    The other arguments and the result are those of `attention`. `lse` must already include the `sinks`. A row
    whose `lse` is infinite, of either sign, adds nothing.
    """
    check_name(backend)
    options = AttentionOptions(
        _scale(q, scale), causal, key_mask, kv_len, mass, _float32(row_weight),
        window, positions, softcap, _float32(sinks), block_table,
    )  # fmt: skip
    _library.attention_mass(backend, _constant(q), _constant(k), _constant(lse), *options)


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    row_starts: Tensor,
    sequence: Tensor,
    prefix_len: Tensor,
    max_rows: int | None = None,
    key_mask: Tensor | None = None,
    row_mask: Tensor | None = None,
    positions: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    mass: Tensor | None = None,
    mass_rows: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention for many continuations of cached sequences at once, with no padding and no copy of the cache.

    A segment is a run of new tokens that continues a prefix of one cached sequence. The T rows of all S
    segments lie end to end. Each row attends, under one softmax, to the visible keys of its segment's prefix
    and to its segment's rows up to itself.

    Args:
        q: [T, H, D].
        k, v: [T, Hkv, D], the rows' own keys and values. H is a multiple of Hkv.
        k_cache, v_cache: [B, Hkv, N, D], or [pages, page_size, Hkv, D] with `block_table`. They are only read.
            They have `q`'s dtype, or both are FP8 (`float8_e4m3fn` or `float8_e5m2`).
        row_starts: int32 [S + 1], never decreasing. Segment s has rows `row_starts[s]` to `row_starts[s + 1]`.
        sequence: int32 [S], the cached sequence that each segment continues. Segments may share one.
        prefix_len: int32 [S], how many of that sequence's first slots the segment sees.
        max_rows: the most rows in one segment, T by default. It is a hint that helps a GPU choose its tiles.
        key_mask: bool [S, N]. False hides a cached key from a segment, and the key may then hold anything.
        row_mask: bool [T]. False hides a row's own key from every row, itself included.
        positions: int32 [T], each row's position for `window`. By default the rows are numbered from
            `prefix_len`. The position of a cached key is its slot.
        scale, window, softcap, sinks, block_table: as in `attention`.
        mass: float32 [G, N] (summed over heads) or [G, H, N]. The probability that the rows give to each
            cached key is added to it in place.
        mass_rows: int32 [G, 2]. Line g of `mass` sums the rows from `mass_rows[g, 0]` up to `mass_rows[g, 1]`,
            which lie in one segment. Spans may overlap or be empty. By default each segment has one line.
        return_lse: also return the log-sum-exp, float32 [T, H].

    Returns:
        `out` [T, H, D], contiguous, or `(out, lse)`. A row that sees no key, or is in no segment, gives zeros.
    """
    if kernels := _library.direct(backend, q):
        result = kernels.try_packed_attention(
            q, k, v, k_cache, v_cache, row_starts, sequence, prefix_len, max_rows, key_mask, row_mask, positions,
            scale, window, softcap, sinks, block_table, mass, mass_rows, return_lse,
        )  # fmt: skip
        if result is not None:
            return result
    check_name(backend)
    for name, x in (("row_starts", row_starts), ("sequence", sequence), ("prefix_len", prefix_len)):
        if not isinstance(x, Tensor):
            raise InputError(f"{name} must be an int32 tensor, not {type(x).__name__}")
    options = PackedOptions(
        _scale(q, scale), row_starts, sequence, prefix_len, max_rows, key_mask, row_mask, positions,
        window, softcap, _float32(sinks), block_table, mass, mass_rows,
    )  # fmt: skip
    out, lse = _library.packed_attention(backend, *map(_constant, (q, k, v, k_cache, v_cache)), *options)
    return (out, lse) if return_lse else out


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float, *, backend: str | None = None) -> Tensor:
    """Mark the highest `ratio` of each row's eligible scores. `scores`, `eligible` and the result are [B, N].

    A row with n eligible scores gets `max(1, int(n * ratio))` marks, or none when n or `ratio` is 0. A tie goes
    to the lower index, and NaN ranks last.
    """
    if (kernels := _library.direct(backend, scores)) and (
        mask := kernels.try_topk_mask(scores, eligible, ratio)
    ) is not None:
        return mask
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
    """Compute the entropy, the `targets`' log-probability and the log-sum-exp in one read of `logits` [..., V].

    A logit of -inf is a probability of zero. A target outside the vocabulary gives a NaN `logprob`.
    """
    if (kernels := _library.direct(backend, logits)) and (stats := kernels.try_token_stats(logits, targets)):
        return TokenStats(*stats)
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
    """Compute the `token_stats` of `hidden` [..., K] @ `weight` [V, K].T + `bias`, without storing the logits."""
    check_name(backend)
    rows, flat_targets = _as_rows("hidden", hidden, targets)
    bias = None if bias is None else _constant(bias)
    values = _library.linear_token_stats(backend, rows, _constant(weight), flat_targets, bias, softcap)
    return _as_stats(values, hidden.shape[:-1], targets)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:
    """Compute `activation(norm(x) @ weight.T + bias) + residual`.

    Only the result is rounded, except for several rows on a GPU, where cuBLAS takes and gives `x`'s dtype.

    Args:
        x: [..., K]. The result is [..., N], and it and every other tensor but the weights have `x`'s dtype.
        weight: [N, K]. If `x` is float32, it may be bfloat16 or float16, which halves the memory that is read.
        bias: [N].
        activation: "relu", "silu", "gelu", "gelu_tanh" or "quick_gelu".
        gate, gate_bias: a second weight and bias. The activation then applies to their result, which multiplies
            `weight`'s, as in a gated MLP.
        residual: [..., N].
        norm: "rms" or "layer", with `norm_weight` [K], `eps`, and an optional `norm_bias` [K].
    """
    check_name(backend)
    rows, _ = _as_rows("x", x, None)
    if residual is not None:
        if residual.dim() != x.dim() or residual.shape[:-1] != x.shape[:-1]:
            raise InputError(
                f"residual must have a row for each of x's {list(x.shape[:-1])}, not {list(residual.shape)}"
            )
        residual, _ = _as_rows("residual", residual, None)
    options = LinearOptions(bias, activation, gate, gate_bias, residual, norm, norm_weight, norm_bias, eps)
    constants = (_constant(value) if isinstance(value, Tensor) else value for value in options)
    out = _library.linear(backend, rows, _constant(weight), *constants)
    return out.view(*x.shape[:-1], out.shape[1])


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
    if (kernels := _library.direct(backend, confidence)) and (
        chosen := kernels.try_beam_rerank(confidence, span_ids, threshold, reduce, valid)
    ):
        return Reranked(*chosen)
    check_name(backend)
    spans = _integers("span_ids", span_ids, torch.int32)
    return Reranked(*_library.beam_rerank(backend, _constant(confidence), spans, threshold, reduce, valid))
