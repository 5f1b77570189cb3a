"""Attention with an online softmax, from one decoded token to a long prefill.

The query heads that share a head of keys (a group) are folded into the rows, so that one read of a key serves them
all. Hidden keys are not read. A program takes one tile of rows and one share of their keys through the loop in
`_softmax.py`. Decoding has a 16-row tile and as many shares as fill the chip, which `_merge.py` then combines. A
prefill has 128-row tiles and one share. The shares are cut on the device from `kv_len`, so the work on a half-empty
static cache is spread evenly too.

With few rows the scores are kept, at 4 bytes for each key and row, and the merge turns them into mass. With many
rows it is cheaper to read the keys again, which `attention_mass.py` does.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import AttentionOptions, key_shape
from uqkernels.ops.triton._keys import (
    VISIBILITY,
    as_stored,
    cache_strides,
    filled_length,
    first_seen,
    horizon_of,
    last_seen,
    load_vectors,
    page_size,
    position_of,
    visibility,
)
from uqkernels.ops.triton._launch import Launch, chip, launch, with_row_stride
from uqkernels.ops.triton._merge import merge
from uqkernels.ops.triton._softmax import attend_keys, plan_tiles, start_softmax, store_rows
from uqkernels.ops.triton.attention_mass import attention_mass


@triton.jit(do_not_specialize=[*VISIBILITY, "sinks", "batches", "kv_heads", "rows", "keys", "splits"])
def _attention(
    q, k, v, out, lse, kept_scores, q_strides, k_strides, v_strides,
    kv_len, key_mask, mask_stride, table, table_stride, pages, positions, positions_stride, window, causal,
    scale, softcap, sinks, batches, kv_heads, rows, keys, splits,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Writes out [splits, B, Q, H, D], lse [splits, B, H, Q] and kept_scores [B, H, Q, N]."""
    program = tl.program_id(0)
    tiles = tl.cdiv(rows * GROUP, BLOCK_M)
    tile = tiles - 1 - program % tiles  # The last rows see the most keys, so they start first.
    split = program // tiles % splits
    kv_head = (program // tiles // splits % kv_heads).to(tl.int64)
    batch = (program // tiles // splits // kv_heads).to(tl.int64)

    folded = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row = folded // GROUP
    head = kv_head * GROUP + folded % GROUP
    real = row < rows
    q_offset = batch * q_strides[0] + head * q_strides[1] + row.to(tl.int64) * q_strides[2]
    queries = load_vectors(q, q_offset, real, q_strides[3], SIZE, BLOCK_D)

    length = filled_length(kv_len, batch, keys)
    own_slot = last_seen(row, rows, length, causal)
    begin = first_seen(last_seen(tile * BLOCK_M // GROUP, rows, length, causal), window, positions)
    end = last_seen(tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // GROUP, rows - 1), rows, length, causal) + 1
    share = tl.cdiv(tl.maximum(end - begin, 0), splits)
    begin += split * share
    end = tl.minimum(end, begin + share)
    horizon = None
    if window is not None:
        placed = real & (own_slot >= 0)
        own_position = position_of(own_slot, placed, positions, batch * positions_stride)
        horizon = horizon_of(own_position, placed, window)

    heads = kv_heads * GROUP
    kept = None
    if kept_scores is not None:
        kept = kept_scores + ((batch * heads + head) * rows + row) * keys
    peak, total, weighted = start_softmax(sinks, head, real & (split == 0), BLOCK_M, BLOCK_D)
    peak, total, weighted = attend_keys(
        peak, total, weighted, queries, own_slot, horizon, scale, softcap,
        k + kv_head * k_strides[1], v + kv_head * v_strides[1], k_strides, v_strides, batch, begin, end,
        key_mask, batch * mask_stride, table, table_stride, pages,
        positions, batch * positions_stride, kept, real, SIZE, PAGE, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    part = split * batches + batch
    out += ((part * rows + row) * heads + head) * SIZE
    store_rows(peak, total, weighted, out, lse + (part * heads + head) * rows + row, real, SIZE, BLOCK_D)


def _attend(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor, Launch, Launch | None]:
    """`out`, `lse`, the main launch, and the merge's if there is one."""
    batch, heads, rows, size = q.shape
    kv_heads, keys = key_shape(k, o.block_table)
    group = heads // kv_heads
    page = page_size(k, o)
    elaborate = o.softcap is not None or (o.window is not None and o.positions is not None)
    plan = plan_tiles(
        chip(q.device), batch * kv_heads, rows * group, size, q.element_size(), page is not None, elaborate
    )
    splits = plan.splits(keys)

    out = part_out = q.new_empty(batch, rows, heads, size)
    lse = part_lse = q.new_empty(batch, heads, rows, dtype=torch.float32)
    if plan.most_splits > 1:
        part_out = lse.new_empty(splits, batch, rows, heads, size)
        part_lse = lse.new_empty(splits, batch, heads, rows)
    # The merge relies on all rows having been scored against one range of keys.
    fused = o.mass is not None and (rows == 1 or rows * group <= min(32, plan.blocks[0]))
    scores = lse.new_empty(batch, heads, rows, keys) if fused else None

    main = launch(
        _attention, plan.programs * splits,
        q, as_stored(k), as_stored(v), part_out, part_lse, scores,
        q.stride(), cache_strides(k, o), cache_strides(v, o),
        *visibility(k, o), o.scale, o.softcap, with_row_stride(o.sinks)[0],
        batch, kv_heads, rows, keys, splits, group, size, page, *plan.blocks,
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
    merged = None
    if fused or plan.most_splits > 1:
        merged = merge(part_out, part_lse, out, lse, splits, plan.most_splits, scores, o)
    if o.mass is not None and not fused:
        attention_mass(q, k, lse, o)
    return out.transpose(1, 2), lse, main, merged


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, o)[:2]


def repeatable_attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Callable[..., Tensor]]:
    """`out` for one row, and a function `(q, k, v, mass) -> out` that repeats the launches: see `ops/_decoding.py`."""
    first, _, main, merged = _attend(q, k, v, o)
    split = main.args[_attention.arg_names.index("out")].data_ptr() != first.data_ptr()
    attend = main.repeater("q", "k", "v", *(() if split else ("out",)))
    join = merged and merged.repeater("out", *(() if o.mass is None else ("mass",)))

    def repeat(q: Tensor, k: Tensor, v: Tensor, mass: Tensor | None = None) -> Tensor:
        out = torch.empty_like(first)
        attend(q, k, v) if split else attend(q, k, v, out)
        if join:
            join(out) if mass is None else join(out, mass)
        return out

    return first, repeat
