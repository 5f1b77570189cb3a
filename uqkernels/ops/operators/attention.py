"""`attention`, which can hide keys and can add up the probability that each key receives."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, inf

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import as_float32, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._options import AttentionOptions, PackedOptions, key_shape
from uqkernels.ops._reference import Examples, Random, in_float32, slices

# In the order of `AttentionOptions`.
OPTIONS = (
    "float scale, bool causal, Tensor? key_mask, Tensor? kv_len, Tensor(a!)? mass, Tensor? row_weight, "
    "int? window, Tensor? positions, float? softcap, Tensor? sinks, Tensor? block_table"
)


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
    result = _library.direct(
        "try_attention", backend,
        q, k, v, key_mask, kv_len, causal, scale, mass, row_weight, return_lse,
        window, positions, softcap, sinks, block_table,
    )  # fmt: skip
    if result is not None:
        return result
    check_name(backend)
    options = AttentionOptions(
        _checks.scale(q, scale), causal, key_mask, kv_len, mass, as_float32(row_weight),
        window, positions, softcap, as_float32(sinks), block_table,
    )  # fmt: skip
    out, lse = operator(backend, constant(q), constant(k), constant(v), *options)
    return (out, lse) if return_lse else out


def check(q: Tensor, k: Tensor, v: Tensor | None, o: AttentionOptions) -> None:
    _checks.leading("q", q, "B", "H", "Q", "D")
    batch, heads, rows, _ = q.shape
    _, keys = _checks.cache(q, k, v, o.block_table, batch, ("k", "v"))
    _checks.matches("key_mask", o.key_mask, q, torch.bool, (batch, keys))
    _checks.matches("kv_len", o.kv_len, q, torch.int32, (batch,))
    _checks.mass(o.mass, q, batch, keys)
    _checks.matches("row_weight", o.row_weight, q, torch.float32, (batch, rows))
    _checks.matches("positions", o.positions, q, torch.int32, (batch, keys))
    _checks.matches("sinks", o.sinks, q, torch.float32, (heads,))
    _checks.softcap(o.softcap)
    if o.window is not None and (o.window < 1 or not o.causal):
        raise InputError(f"window must be at least 1, with causal=True; got {o.window}, causal={o.causal}")


def outputs(backend: str | None, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out = q.new_empty(batch, rows, heads, size).transpose(1, 2)
    return out, q.new_empty(batch, heads, rows, dtype=torch.float32)


@_library.operator(f"(str? backend, Tensor q, Tensor k, Tensor v, {OPTIONS}) -> (Tensor, Tensor)", outputs)
def operator(backend: str | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Returns `out` [B, H, Q, D] laid out in memory as [B, Q, H, D], the order that the output projection reads.

    A backend's result is copied only if it has another layout.
    """
    options = AttentionOptions(*rest)
    check(q, k, v, options)
    if q.numel() == 0 or k.numel() == 0 or key_shape(k, options.block_table)[1] == 0:
        out, lse = outputs(backend, q)
        return out.zero_(), lse.fill_(-torch.inf) if options.sinks is None else lse.copy_(options.sinks[:, None])
    out, lse = _dispatch.run("attention", backend, q, k, v, options)
    _, heads, rows, size = out.shape
    if out.stride() != (rows * heads * size, size, heads * size, 1):
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out, lse.contiguous()


def per_head(x: Tensor, heads: int, block_table: Tensor | None) -> Tensor:
    """Keys or values, paged or not, as float32 [B, H, N, D]."""
    if block_table is not None:
        x = x[block_table.long().clamp(0, len(x) - 1)].flatten(1, 2).transpose(1, 2)
    return x.float().repeat_interleave(heads // x.shape[1], dim=1)


def visible_keys(q: Tensor, k: Tensor, o: AttentionOptions) -> Tensor:
    """bool [B, 1, Q, N]: which keys each row sees."""
    batch, _, rows, _ = q.shape
    keys = key_shape(k, o.block_table)[1]
    slot = torch.arange(keys, device=q.device)
    length = slot.new_full((batch,), keys) if o.kv_len is None else o.kv_len.long().clamp(0, keys)
    own_slot = length[:, None] - rows + torch.arange(rows, device=q.device)
    visible = (slot < length[:, None, None]).expand(batch, rows, keys)
    if o.key_mask is not None:
        visible = visible & o.key_mask[:, None]
    if o.block_table is not None:
        exists = (o.block_table >= 0) & (o.block_table < len(k))
        visible = visible & exists.repeat_interleave(k.shape[1], dim=1)[:, None]
    if o.causal:
        visible = visible & (slot <= own_slot[..., None])
    if o.window is not None:
        position = slot.expand(batch, keys) if o.positions is None else o.positions.long()
        own_position = position.gather(1, own_slot.clamp(min=0))
        visible = visible & (own_position[..., None] - position[:, None] < o.window)
    return visible[:, None]


def scaled(products: Tensor, visible: Tensor, o: AttentionOptions | PackedOptions) -> Tensor:
    scores = products * o.scale
    if o.softcap is not None:
        scores = o.softcap * torch.tanh(scores / o.softcap)
    return scores.masked_fill(~visible, -inf)


def scores_of(q: Tensor, k: Tensor, visible: Tensor, o: AttentionOptions) -> Tensor:
    return scaled(q.float() @ per_head(k, q.shape[1], o.block_table).mT, visible, o)


def probabilities(scores: Tensor, visible: Tensor, lse: Tensor) -> Tensor:
    return torch.where(visible & ~lse.isinf()[..., None], (scores - lse[..., None]).exp(), 0.0)


def add_mass(p: Tensor, visible: Tensor, o: AttentionOptions) -> None:
    if o.mass is None:
        return
    if o.row_weight is not None:
        weight = o.row_weight[:, None, :, None]
        p = torch.where(visible & (weight != 0), p * weight, 0.0)
    o.mass.add_(p.sum(2) if o.mass.dim() == 3 else p.sum((1, 2)))


@in_float32
def reference(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    visible = visible_keys(q, k, o)
    scores = scores_of(q, k, visible, o)
    lse = scores.logsumexp(-1)
    if o.sinks is not None:
        lse = torch.logaddexp(lse, o.sinks[:, None])
    p = probabilities(scores, visible, lse)
    add_mass(p, visible, o)
    values = torch.where(visible.any(2)[..., None], per_head(v, q.shape[1], o.block_table), 0.0)
    return (p @ values).to(q.dtype), lse


def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor | None, out: Tensor | None, lse: Tensor, o: AttentionOptions) -> None:
    _extension.kernels.attention(
        q, k, v, out, lse, o.key_mask, o.kv_len, o.mass, o.row_weight, o.positions, o.sinks, o.block_table,
        None, None, None, None, None, None,
        float(o.scale), float(o.softcap or 0), o.causal, o.window or 0,
        DTYPES[q.dtype], DTYPES[k.dtype], torch.get_num_threads(),
    )  # fmt: skip


def cpu(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out = q.new_empty_strided((batch, heads, rows, size), (rows * heads * size, size, heads * size, 1))
    lse = q.new_empty((batch, heads, rows), dtype=torch.float32)
    attend_on_cpu(q, k, v, out, lse, o)
    return out, lse


def split(q: Tensor, k: Tensor, o: AttentionOptions) -> Iterator[tuple[slice, slice, slice, AttentionOptions]]:
    """For each piece: its sequences, its rows, its part of the cache's first axis, and its options."""
    batch, heads, rows, size = q.shape
    keys = key_shape(k, o.block_table)[1]
    length = q.new_full((batch,), keys, dtype=torch.int32) if o.kv_len is None else o.kv_len.clamp(0, keys)
    names = [name for name in ("key_mask", "mass", "positions", "block_table") if getattr(o, name) is not None]
    for some in slices(0, batch, heads * keys * max(rows, size)):
        for part in slices(0, rows, heads * keys * (some.stop - some.start)):
            own = o._replace(
                **{name: getattr(o, name)[some] for name in names},
                kv_len=length[some] - (rows - part.stop) * o.causal,  # The later rows' keys are not there yet.
                row_weight=None if o.row_weight is None else o.row_weight[some, part],
            )
            yield some, part, some if o.block_table is None else slice(None), own


def pieces(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out, lse = q.new_empty(batch, rows, heads, size).transpose(1, 2), q.new_empty(q.shape[:3], dtype=torch.float32)
    for some, part, cached, own in split(q, k, o):
        out[some, :, part], lse[some, :, part] = reference(q[some, :, part], k[cached], v[cached], own)
    return out, lse


def examples(random: Random) -> Examples:
    k, v, visible = random(2, 2, 150, 64), random(2, 2, 150, 64), random(2, 150) > 0

    def call(q: Tensor, backend: str) -> tuple[Tensor, ...]:
        mass = torch.zeros(2, 150, device=q.device)
        return *attention(q, k, v, key_mask=visible, mass=mass, return_lse=True, backend=backend), mass

    yield "attention (decode)", functools.partial(call, random(2, 6, 1, 64))
    yield "attention (many rows)", functools.partial(call, random(2, 6, 70, 64))
