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


def key_shape(k: Tensor, block_table: Tensor | None) -> tuple[int, int]:
    """(Hkv, N) of a plain or a paged cache."""
    if block_table is None:
        return k.shape[1], k.shape[2]
    return k.shape[2], block_table.shape[1] * k.shape[1]
