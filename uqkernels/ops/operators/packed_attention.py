"""`packed_attention`: many continuations of cached sequences in one call. Every side pass runs on it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nan

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import as_float32, constant
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._options import PackedOptions, key_shape
from uqkernels.ops._reference import Examples, Random, in_float32, slices
from uqkernels.ops.operators.attention import (
    per_head,
    probabilities,
    scaled,
)

# In the order of `PackedOptions`.
_PACKED_OPTIONS = (
    "float scale, Tensor row_starts, Tensor sequence, Tensor prefix_len, SymInt? max_rows, Tensor? key_mask, "
    "Tensor? row_mask, Tensor? positions, int? window, float? softcap, Tensor? sinks, Tensor? block_table, "
    "Tensor(a!)? mass, Tensor? mass_rows"
)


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
    result = _library.direct(
        "try_packed_attention", backend,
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
        _checks.scale(q, scale), row_starts, sequence, prefix_len, max_rows, key_mask, row_mask, positions,
        window, softcap, as_float32(sinks), block_table, mass, mass_rows,
    )  # fmt: skip
    out, lse = operator(backend, *map(constant, (q, k, v, k_cache, v_cache)), *options)
    return (out, lse) if return_lse else out


def check(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions) -> None:
    _checks.leading("q", q, "T", "H", "D")
    rows, heads, size = q.shape
    batch = _checks.length(k_cache if o.block_table is None else o.block_table)
    kv_heads, keys = _checks.cache(q, k_cache, v_cache, o.block_table, batch, ("k_cache", "v_cache"))
    _checks.matches("k", k, q, q.dtype, (rows, kv_heads, size))
    _checks.matches("v", v, q, q.dtype, (rows, kv_heads, size))
    segments = _checks.length(o.sequence)
    _checks.matches("sequence", o.sequence, q, torch.int32, (segments,))
    _checks.matches("row_starts", o.row_starts, q, torch.int32, (segments + 1,))
    _checks.matches("prefix_len", o.prefix_len, q, torch.int32, (segments,))
    _checks.matches("key_mask", o.key_mask, q, torch.bool, (segments, keys))
    _checks.matches("row_mask", o.row_mask, q, torch.bool, (rows,))
    _checks.matches("positions", o.positions, q, torch.int32, (rows,))
    _checks.matches("sinks", o.sinks, q, torch.float32, (heads,))
    lines = segments if o.mass_rows is None else _checks.length(o.mass_rows)
    _checks.matches("mass_rows", o.mass_rows, q, torch.int32, (lines, 2))
    _checks.mass(o.mass, q, lines, keys)
    _checks.softcap(o.softcap)
    if o.mass is None and o.mass_rows is not None:
        raise InputError("mass_rows was given without a mass to add to")
    if o.window is not None and o.window < 1:
        raise InputError(f"window must be at least 1, not {o.window}")
    if o.max_rows is not None and o.max_rows < 0:
        raise InputError(f"max_rows cannot be negative; got {o.max_rows}")


def outputs(backend: str | None, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@_library.operator(
    f"(str? backend, Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, {_PACKED_OPTIONS})"
    " -> (Tensor, Tensor)",
    outputs,
)
def operator(
    backend: str | None, q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    options = PackedOptions(*rest)
    check(q, k, v, k_cache, v_cache, options)
    if q.numel() == 0 or options.sequence.numel() == 0:
        out, lse = outputs(backend, q)
        return out.zero_(), lse.fill_(-torch.inf) if options.sinks is None else lse.copy_(options.sinks)
    if k_cache.numel() == 0 or (options.block_table is not None and options.block_table.numel() == 0):
        # Backends meet an empty cache in one form only: a single dense sequence with no slots.
        k_cache = v_cache = k.new_empty(1, k.shape[1], 0, k.shape[2])
        options = options._replace(key_mask=None, block_table=None, mass=None, mass_rows=None)
    elif options.mass is not None and options.mass.numel() == 0:
        options = options._replace(mass=None, mass_rows=None)
    return _dispatch.run("packed_attention", backend, q, k, v, k_cache, v_cache, options)


def segments_of_rows(rows: int, o: PackedOptions) -> tuple[Tensor, Tensor]:
    """Where each segment starts [S + 1], and each row's segment [T]."""
    starts = o.row_starts.long().clamp(0, rows).cummax(0).values
    return starts, (torch.arange(rows, device=starts.device)[:, None] >= starts[1:-1]).sum(1)


def packed_visible(starts: Tensor, segment: Tensor, k_cache: Tensor, o: PackedOptions, part: slice) -> Tensor:
    """bool [rows in `part`, N + T]: which slots of its cached sequence, and then which rows, each row sees."""
    keys = key_shape(k_cache, o.block_table)[1]
    every, slot = torch.arange(len(segment), device=starts.device), torch.arange(keys, device=starts.device)
    prefix = o.prefix_len.long().clamp(0, keys)[segment]
    position = prefix + every - starts[segment] if o.positions is None else o.positions.long()
    row, prefix, segment = every[part], prefix[part], segment[part]
    sequence = o.sequence[segment]
    batch = len(k_cache if o.block_table is None else o.block_table)
    cached = (slot < prefix[:, None]) & ((sequence >= 0) & (sequence < batch))[:, None]
    if o.key_mask is not None:
        cached = cached & o.key_mask[segment]
    if o.block_table is not None:
        pages = o.block_table[sequence.clamp(0, batch - 1)]
        cached = cached & ((pages >= 0) & (pages < len(k_cache))).repeat_interleave(k_cache.shape[1], dim=1)
    own = (every >= starts[segment, None]) & (every <= row[:, None])
    if o.row_mask is not None:
        own = own & o.row_mask
    visible = torch.cat([cached, own], dim=1) & ((row >= starts[0]) & (row < starts[-1]))[:, None]
    if o.window is not None:
        visible = visible & (position[part, None] - torch.cat([slot, position]) < o.window)
    return visible


def _mix(p: Tensor, visible: Tensor, values: Tensor) -> Tensor:
    """`p @ values`, in which a value that is not finite spoils only the rows that see it."""
    broken = ~values.isfinite()
    return (p @ values.masked_fill(broken, 0)).masked_fill(visible.float() @ broken.float() > 0, nan)


@in_float32
def reference(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions, part: slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Every row is multiplied with every cached sequence and keeps its own, so no index is read on the host.

    `part` picks the rows to compute, for `pieces`.
    """
    rows, heads, _ = q.shape
    keys = key_shape(k_cache, o.block_table)[1]
    batch = len(k_cache if o.block_table is None else o.block_table)
    starts, segment = segments_of_rows(rows, o)
    visible = packed_visible(starts, segment, k_cache, o, part)
    row, segment = torch.arange(rows, device=q.device)[part], segment[part]
    sequence = o.sequence[segment, None]

    def cached(x: Tensor, b: int) -> Tensor:
        one = (x[b : b + 1], None) if o.block_table is None else (x, o.block_table[b : b + 1])
        return per_head(one[0], heads, one[1])[0]

    queries, own_k, own_v = (per_head(x.transpose(0, 1)[None], heads, None)[0] for x in (q[part], k, v))
    products = queries.new_zeros(heads, len(row), keys)
    for b in range(batch):
        products = torch.where(sequence == b, queries @ cached(k_cache, b).mT, products)
    scores = scaled(torch.cat([products, queries @ own_k.mT], dim=2), visible, o)
    lse = scores.logsumexp(-1)
    if o.sinks is not None:
        lse = torch.logaddexp(lse, o.sinks[:, None])
    p = probabilities(scores, visible, lse)
    out = _mix(p[..., keys:], visible[:, keys:], own_v)
    for b in range(batch):
        out = torch.where(sequence == b, out + _mix(p[..., :keys], visible[:, :keys], cached(v_cache, b)), out)
    if o.mass is not None:
        first, stop = (starts[:-1], starts[1:]) if o.mass_rows is None else o.mass_rows.long().clamp(0, rows).unbind(1)
        summed = (row >= first[:, None]) & (row < stop[:, None]) & (first[:, None] >= starts[segment])
        lines = _mix(summed.float(), summed, p[..., :keys])
        o.mass.add_(lines.transpose(0, 1) if o.mass.dim() == 3 else lines.sum(0))
    return out.transpose(0, 1).contiguous().to(q.dtype), lse.T.contiguous()


def cpu(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _extension.kernels.attention(
        q, k_cache, v_cache, out, lse, o.key_mask, o.prefix_len, o.mass, None, o.positions, o.sinks, o.block_table,
        k, v, o.row_starts, o.sequence, o.row_mask, o.mass_rows,
        float(o.scale), float(o.softcap or 0), True, o.window or 0,
        DTYPES[q.dtype], DTYPES[k_cache.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return out, lse


def pieces(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions
) -> tuple[Tensor, Tensor]:
    rows, heads, _ = q.shape
    out, lse = q.new_empty(q.shape), q.new_empty(rows, heads, dtype=torch.float32)
    for part in slices(0, rows, heads * (key_shape(k_cache, o.block_table)[1] + rows)):
        out[part], lse[part] = reference(q, k, v, k_cache, v_cache, o, part)
    return out, lse


def packed_sdpa(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions, runs: list[tuple[int, range]]
) -> Tensor:
    """`packed_attention`'s output from SDPA, for a dense cache of finite values, and no mass, soft cap or sinks.

    `runs` divides the rows into whole segments of one cached sequence each, and gives that sequence.
    """
    (rows, heads, _), (_, kv_heads, keys, _) = q.shape, k_cache.shape
    out, (starts, segment) = q.new_empty(q.shape), segments_of_rows(rows, o)
    for sequence, run in runs:
        own = slice(run.start, run.stop)
        both_k, both_v = (
            torch.cat([cached[sequence], new[own].transpose(0, 1)], 1).repeat_interleave(heads // kv_heads, 0)[None]
            for cached, new in ((k_cache, k), (v_cache, v))
        )
        for part in slices(run.start, run.stop, keys + rows):
            visible = packed_visible(starts, segment, k_cache, o, part)
            mask = torch.cat([visible[:, :keys], visible[:, keys:][:, own]], 1)
            found = F.scaled_dot_product_attention(q[part].transpose(0, 1)[None], both_k, both_v, mask, scale=o.scale)
            out[part] = found[0].transpose(0, 1)
    return out


def examples(random: Random) -> Examples:
    """Three segments of 1, 40 and 5 rows, of which the last two share a cached sequence."""
    own, k, v = random(46, 10, 64).split([6, 2, 2], dim=1), random(2, 2, 150, 64), random(2, 2, 150, 64)
    indices, visible = ([0, 1, 41, 46], [0, 1, 1], [150, 90, 120]), random(3, 150) > 0
    starts, sequence, prefix = (torch.tensor(x, dtype=torch.int32, device=k.device) for x in indices)

    def call(backend: str) -> tuple[Tensor, ...]:
        mass = torch.zeros(3, 150, device=k.device)
        out, lse = packed_attention(
            own[0], own[1], own[2], k, v, row_starts=starts, sequence=sequence, prefix_len=prefix,
            key_mask=visible, mass=mass, return_lse=True, backend=backend,
        )  # fmt: skip
        return out, lse, mass

    yield "packed_attention", call
