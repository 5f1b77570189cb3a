"""The `triton` backend, with one file for each kernel. `docs/gpu.md` describes the design.

Every kernel keeps four rules:

- Its grid has one axis, because only the first may have more than 65535 programs.
- An index is widened to 64 bits before it is multiplied by a stride.
- Each address has one writer, so the same input gives the same bits.
- Nothing that grows with the sequence is a compile-time constant, so decoding never recompiles.
"""

import importlib
import pkgutil
from typing import Any

from torch import Tensor

from uqkernels.ops.triton._launch import obstacle as obstacle
from uqkernels.ops.triton.attention import repeatable_attention as repeatable_attention

# An op's launcher has the name of its file. The files that start with an underscore hold what kernels share.
_OPS = [own.name for own in pkgutil.iter_modules(__path__) if not own.name.startswith("_")]
globals().update({op: getattr(importlib.import_module(f"{__name__}.{op}"), op) for op in _OPS})

_MAX_HEAD_SIZE = 256
_MAX_NORMED = 1 << 15  # A program holds a whole row.


def unsupported(op: str, first: Tensor, *rest: Any) -> str | None:
    if op not in _OPS:
        return "it has no kernel"
    if (reason := obstacle(first.device)) is not None:
        return reason
    if op in ("attention", "attention_mass", "packed_attention") and first.shape[-1] > _MAX_HEAD_SIZE:
        return f"the head size is {first.shape[-1]}, and the most is {_MAX_HEAD_SIZE}"
    if op == "linear" and rest and rest[-1].norm is not None and first.shape[-1] > _MAX_NORMED:
        return f"the rows have {first.shape[-1]} elements, and the most that it can norm is {_MAX_NORMED}"
    return None
