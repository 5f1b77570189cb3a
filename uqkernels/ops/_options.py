"""The keyword arguments of the ops that have many, in the form in which every backend receives them."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh", "quick_gelu")


class AttentionOptions(NamedTuple):
    """The keyword arguments of `ops.attention` and `ops.attention_mass`.

    Shapes, dtypes and devices have been checked. Strides and the values inside the tensors have not. N is the
    number of slots in a sequence: `k.shape[2]`, or `blocks * page_size` with a block table.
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


class LinearOptions(NamedTuple):
    """The optional arguments of `ops.linear`, for rows [R, K] and a weight [N, K]. They have been checked."""

    bias: Tensor | None = None  # [N]
    activation: str | None = None
    gate: Tensor | None = None  # [N, K]
    gate_bias: Tensor | None = None  # [N]
    residual: Tensor | None = None  # [R, N]
    norm: str | None = None  # "rms" or "layer"
    norm_weight: Tensor | None = None  # [K], given if and only if `norm` is
    norm_bias: Tensor | None = None  # [K]
    eps: float = 1e-6


class HeadsOptions(NamedTuple):
    """The arguments of `project_heads`, for rows [T, K]. All but the caches are contiguous."""

    norm_weight: Tensor  # [K], of the RMS norm that comes first
    eps: float
    q_weight: Tensor  # [H * D, K]
    k_weight: Tensor  # [Hkv * D, K]
    v_weight: Tensor
    q_bias: Tensor | None
    k_bias: Tensor | None
    v_bias: Tensor | None
    q_norm: Tensor | None  # [D], of an RMS norm over each head; both or neither
    k_norm: Tensor | None
    head_eps: float
    cos: Tensor  # [T, D]
    sin: Tensor
    k_cache: Tensor  # [slots, 1, Hkv, D], dense in its last axis, and with the same strides as the next
    v_cache: Tensor
    slots: Tensor  # int32 [T], where each row's key and value go; -1 for nowhere


def key_shape(k: Tensor, block_table: Tensor | None) -> tuple[int, int]:
    """The number of key heads and of slots in a sequence, for a dense or a paged cache."""
    if block_table is None:
        return k.shape[1], k.shape[2]
    return k.shape[2], block_table.shape[1] * k.shape[1]
