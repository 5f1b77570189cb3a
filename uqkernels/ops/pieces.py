"""The reference in bounded memory, for a GPU on which Triton's kernels do not run. Only `backend=None` comes here.

The reference builds several float32 matrices of heads x rows x keys, which is gigabytes for a long prompt. Here it
gets a few rows at a time. It still makes a float32 copy of one sequence's keys and values for each head.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.ops import reference
from uqkernels.ops._options import AttentionOptions, PackedOptions, key_shape
from uqkernels.ops.reference import beam_rerank, linear, topk_mask, unsupported

__all__ = [
    "attention",
    "attention_mass",
    "beam_rerank",
    "linear",
    "linear_token_stats",
    "packed_attention",
    "token_stats",
    "topk_mask",
    "unsupported",
]

_PIECE = 1 << 24  # about the most elements in one temporary


def _slices(start: int, stop: int, elements_each: int) -> list[slice]:
    step = max(1, _PIECE // max(1, elements_each))
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _pieces(q: Tensor, k: Tensor, o: AttentionOptions) -> Iterator[tuple[slice, slice, slice, AttentionOptions]]:
    """For each piece: its sequences, its rows, its part of the cache's first axis, and its options."""
    batch, heads, rows, size = q.shape
    keys = key_shape(k, o.block_table)[1]
    length = q.new_full((batch,), keys, dtype=torch.int32) if o.kv_len is None else o.kv_len.clamp(0, keys)
    names = [name for name in ("key_mask", "mass", "positions", "block_table") if getattr(o, name) is not None]
    for some in _slices(0, batch, heads * keys * max(rows, size)):
        for part in _slices(0, rows, heads * keys * (some.stop - some.start)):
            own = o._replace(
                **{name: getattr(o, name)[some] for name in names},
                kv_len=length[some] - (rows - part.stop) * o.causal,  # The later rows' keys are not there yet.
                row_weight=None if o.row_weight is None else o.row_weight[some, part],
            )
            yield some, part, some if o.block_table is None else slice(None), own


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out, lse = q.new_empty(batch, rows, heads, size).transpose(1, 2), q.new_empty(q.shape[:3], dtype=torch.float32)
    for some, part, cached, own in _pieces(q, k, o):
        out[some, :, part], lse[some, :, part] = reference.attention(q[some, :, part], k[cached], v[cached], own)
    return out, lse


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    for some, part, cached, own in _pieces(q, k, o):
        reference.attention_mass(q[some, :, part], k[cached], lse[some, :, part], own)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions
) -> tuple[Tensor, Tensor]:
    rows, heads, _ = q.shape
    out, lse = q.new_empty(q.shape), q.new_empty(rows, heads, dtype=torch.float32)
    for part in _slices(0, rows, heads * (key_shape(k_cache, o.block_table)[1] + rows)):
        out[part], lse[part] = reference.packed_attention(q, k, v, k_cache, v_cache, o, part)
    return out, lse


def packed_sdpa(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions, runs: list[tuple[int, range]]
) -> Tensor:
    """`packed_attention`'s output from SDPA, for a dense cache of finite values, and no mass, soft cap or sinks.

    `runs` divides the rows into whole segments of one cached sequence each, and gives that sequence.
    """
    (rows, heads, _), (_, kv_heads, keys, _) = q.shape, k_cache.shape
    out, (starts, segment) = q.new_empty(q.shape), reference.segments_of_rows(rows, o)
    for sequence, run in runs:
        own = slice(run.start, run.stop)
        both_k, both_v = (
            torch.cat([cached[sequence], new[own].transpose(0, 1)], 1).repeat_interleave(heads // kv_heads, 0)[None]
            for cached, new in ((k_cache, k), (v_cache, v))
        )
        for part in _slices(run.start, run.stop, keys + rows):
            visible = reference.packed_visible(starts, segment, k_cache, o, part)
            mask = torch.cat([visible[:, :keys], visible[:, keys:][:, own]], 1)
            found = F.scaled_dot_product_attention(q[part].transpose(0, 1)[None], both_k, both_v, mask, scale=o.scale)
            out[part] = found[0].transpose(0, 1)
    return out


def _joined(pieces: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
    parts = _slices(0, len(logits), logits.shape[1])
    return _joined([reference.token_stats(logits[part], None if targets is None else targets[part]) for part in parts])


@reference._in_float32
def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, ...]:
    found = []
    for part in _slices(0, len(hidden), len(weight)):
        rows, tokens = hidden[part].float(), _slices(0, len(weight), weight.shape[1])
        logits = torch.cat([F.linear(rows, weight[some].float()) for some in tokens], 1)
        logits = logits if bias is None else logits + bias
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        found.append(reference.token_stats(logits, None if targets is None else targets[part]))
    return _joined(found)
