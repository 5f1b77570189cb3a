"""The `triton` backend, with one file for each kernel. `docs/gpu-kernels.md` describes the design.

Every kernel keeps four rules:

- Its grid has one axis, because only the first may have more than 65535 programs.
- An index is widened to 64 bits before it is multiplied by a stride.
- Each address has one writer, so the same input gives the same bits.
- Nothing that grows with the sequence is a compile-time constant, so decoding never recompiles.
"""

from typing import Any

from torch import Tensor

from uqkernels.ops.triton._launch import obstacle
from uqkernels.ops.triton.attention import attention, repeatable_attention
from uqkernels.ops.triton.attention_mass import attention_mass
from uqkernels.ops.triton.beam_rerank import beam_rerank
from uqkernels.ops.triton.linear import linear
from uqkernels.ops.triton.linear_token_stats import linear_token_stats
from uqkernels.ops.triton.packed_attention import packed_attention
from uqkernels.ops.triton.project_heads import project_heads
from uqkernels.ops.triton.token_stats import token_stats
from uqkernels.ops.triton.topk_mask import topk_mask

__all__ = [
    "attention",
    "attention_mass",
    "beam_rerank",
    "linear",
    "linear_token_stats",
    "obstacle",
    "packed_attention",
    "project_heads",
    "repeatable_attention",
    "token_stats",
    "topk_mask",
    "unsupported",
]

_MAX_HEAD_SIZE = 256
_MAX_NORMED = 1 << 15  # A program holds a whole row.


def unsupported(op: str, first: Tensor, *rest: Any) -> str | None:
    if (reason := obstacle(first.device)) is not None:
        return reason
    if op in ("attention", "attention_mass", "packed_attention") and first.shape[-1] > _MAX_HEAD_SIZE:
        return f"the head size is {first.shape[-1]}, and the most is {_MAX_HEAD_SIZE}"
    if op == "linear" and rest and rest[-1].norm is not None and first.shape[-1] > _MAX_NORMED:
        return f"the rows have {first.shape[-1]} elements, and the most that it can norm is {_MAX_NORMED}"
    return None
