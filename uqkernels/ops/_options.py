"""What every backend's `attention` and `attention_mass` receive beside the tensors themselves."""

from typing import NamedTuple

from torch import Tensor


class AttentionOptions(NamedTuple):
    """Checked for shape, dtype and device; the strides and the values inside the tensors are arbitrary.

    N is the number of logical key slots: `k.shape[2]`, or `blocks * page_size` with a block table.
    """

    scale: float
    causal: bool = True
    key_mask: Tensor | None = None  # bool [B, N]
    kv_len: Tensor | None = None  # int32 [B], to be clamped to 0..N
    mass: Tensor | None = None  # float32 [B, N] or [B, H, N], added to in place
    row_weight: Tensor | None = None  # float32 [B, Q]
    window: int | None = None  # only with `causal`
    positions: Tensor | None = None  # int32 [B, N], read only with `window`
    softcap: float | None = None
    sinks: Tensor | None = None  # float32 [H]
    block_table: Tensor | None = None  # int32 [B, blocks]; a page number out of range hides its keys


class PackedOptions(NamedTuple):
    """The keyword arguments of `ops.packed_attention`, for T rows in S segments and G lines of mass.

    Shapes, dtypes and devices have been checked. Strides and the values inside the tensors have not.
    """

    scale: float
    row_starts: Tensor  # int32 [S + 1], to be clamped to 0..T and raised to the highest start so far
    sequence: Tensor  # int32 [S]; a number out of range hides the whole cache
    prefix_len: Tensor  # int32 [S], to be clamped to 0..N
    max_rows: int | None = None  # may affect the speed, and never the result's correctness
    key_mask: Tensor | None = None  # bool [S, N]
    row_mask: Tensor | None = None  # bool [T]
    positions: Tensor | None = None  # int32 [T], read only with `window`
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # float32 [H]
    block_table: Tensor | None = None  # int32 [B, blocks]; a page number out of range hides its keys
    mass: Tensor | None = None  # float32 [G, N] or [G, H, N], added to in place
    mass_rows: Tensor | None = None  # int32 [G, 2]; a span is cut at the end of its first row's segment


def key_shape(k: Tensor, block_table: Tensor | None) -> tuple[int, int]:
    """(Hkv, N) of a plain or a paged cache."""
    if block_table is None:
        return k.shape[1], k.shape[2]
    return k.shape[2], block_table.shape[1] * k.shape[1]
