"""Which keys a row sees and where they lie, for all the attention kernels."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.ops._options import AttentionOptions, PackedOptions
from uqkernels.ops.triton._launch import with_row_stride
from uqkernels.ops.triton._math import narrow, soft_cap

# The kernels' parameters for `visibility`, in order. Triton would otherwise compile anew whenever one of
# them became a multiple of 16, or ceased to be.
VISIBILITY = (
    "kv_len", "key_mask", "mask_stride", "table", "table_stride", "pages", "positions", "positions_stride",
    "window", "causal",
)  # fmt: skip

_BYTES = {torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.int8}


def window_of(o: AttentionOptions | PackedOptions) -> int | None:
    """The window, capped so that sums with it fit in 64 bits. No two int32 positions are further apart."""
    return o.window and min(o.window, 2**32)


def visibility(k: Tensor, o: AttentionOptions) -> tuple[Any, ...]:
    return (
        with_row_stride(o.kv_len)[0],
        *with_row_stride(o.key_mask),
        *with_row_stride(o.block_table),
        k.shape[0],
        *with_row_stride(None if o.window is None else o.positions),
        window_of(o),
        int(o.causal),
    )


def cache_strides(x: Tensor, o: AttentionOptions | PackedOptions) -> tuple[int, ...]:
    """Strides in the order (sequence or page, head, slot, element). A dense cache has one page per sequence."""
    if o.block_table is None:
        return x.stride()
    page, slot, head, element = x.stride()
    return page, head, slot, element


def as_stored(x: Tensor) -> Tensor:
    """A cache as the kernels take it. FP8 goes as bytes, since Triton has no e4m3 type before sm_89: see `widen`."""
    return x.view(_BYTES[x.dtype]) if x.dtype in _BYTES else x


def page_size(k: Tensor, o: AttentionOptions | PackedOptions) -> int | None:
    return None if o.block_table is None else k.shape[1]


@triton.jit
def filled_length(kv_len, batch, keys):
    if kv_len is not None:
        keys = tl.minimum(tl.maximum(tl.load(kv_len + batch), 0), keys)
    return keys


@triton.jit
def last_seen(row, rows, length, causal):
    """The last slot that `row` sees; negative if it sees none."""
    return length - 1 - causal * (rows - 1 - row)


@triton.jit
def first_seen(own_slot, window, positions):
    """The first slot that the row in `own_slot`, or any later row, may see."""
    if window is not None and positions is None:
        return tl.maximum(own_slot.to(tl.int64) - window + 1, 0).to(tl.int32)
    else:
        return tl.zeros_like(own_slot)


@triton.jit
def position_of(slot, wanted, positions, positions_offset):
    if positions is not None:
        slot = tl.load(positions + positions_offset + slot, wanted, 0)
    return slot


@triton.jit
def horizon_of(position, placed, window):
    """The earliest position that a row at `position` sees. A row that is not `placed` gets the latest possible."""
    return tl.where(placed, tl.maximum(position.to(tl.int64) - window + 1, -(2**31)).to(tl.int32), 2**31 - 1)


@triton.jit
def locate(slot, live, batch, key_mask, mask_offset, table, table_stride, pages, PAGE: tl.constexpr):
    """Return which of the `live` slots are not hidden, each slot's page, and its place in that page."""
    in_range = live
    if key_mask is not None:
        live &= tl.load(key_mask + mask_offset + slot, in_range, 0) != 0
    if table is not None:
        page = tl.load(table + batch * table_stride + slot // PAGE, in_range, -1)
        return live & (page >= 0) & (page < pages), page.to(tl.int64), (slot % PAGE).to(tl.int64)
    else:
        return live, batch, slot.to(tl.int64)


@triton.jit
def load_vectors(base, offset, live, stride, SIZE: tl.constexpr, BLOCK_D: tl.constexpr):
    """[len(offset), BLOCK_D]. A vector that is not `live` is not read, so a NaN in it reaches no product."""
    element = tl.arange(0, BLOCK_D)[None, :]
    wanted = live[:, None]
    if SIZE < BLOCK_D:
        wanted = wanted & (element < SIZE)
    return tl.load(base + offset[:, None] + element.to(tl.int64) * stride, wanted, 0)


@triton.jit
def widen(x, dtype: tl.constexpr):
    """Keys or values in the queries' `dtype`, which holds every FP8 number exactly. uint8 is e4m3, and int8 is e5m2."""
    if x.dtype == tl.int8:  # e5m2 is the upper byte of a float16.
        return narrow((x.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32), dtype)
    elif x.dtype == tl.uint8:
        # With its exponent one bit further right, e4m3 is a float16 that is 256 times too small, subnormals included.
        bits = x.to(tl.uint16)
        magnitude = bits & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, ((bits & 0x80) << 8) | (magnitude << 7)).to(tl.uint16)
        return narrow(bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0, dtype)
    else:
        return x


@triton.jit
def to_scores(products, scale, softcap):
    scores = products * scale
    if softcap is not None:
        scores = soft_cap(scores, softcap)
    return scores
