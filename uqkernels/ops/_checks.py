"""What the ops share to convert and check their arguments. Nothing here reads a tensor's values.

`csrc/direct_calls.h` lets the usual CPU calls of the short ops skip the checks. It may accept nothing that they
refuse, which `tests/ops/test_arguments.py` checks.
"""

import math

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops._options import key_shape

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def leading(name: str, x: Tensor, *dims: str) -> None:
    """Check the op's first tensor, which sets the sizes and the device for the rest."""
    if x.dim() != len(dims):
        raise InputError(f"{name} must be [{', '.join(dims)}], not {list(x.shape)}")
    if x.dtype not in _FLOATS:
        raise InputError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")


def matches(name: str, x: Tensor | None, lead: Tensor, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
    if x is None:
        return
    if x.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"{name} must have shape {wanted}, not {list(x.shape)}")
    if x.dtype != dtype:
        raise InputError(f"{name} must be {dtype}, not {x.dtype}")
    if x.device != lead.device:
        raise InputError(f"{name} is on {x.device}, and the other arguments on {lead.device}")


def softcap(cap: float | None) -> None:
    if cap is not None and not 0 < cap < math.inf:
        raise InputError(f"softcap must be positive and finite, not {cap}")


def length(x: Tensor, dim: int = 0) -> int:
    """The size that `x` implies for the other arguments. `matches` then refuses a wrong number of dimensions."""
    return x.shape[dim] if x.dim() else 1


def cache(
    q: Tensor, k: Tensor, v: Tensor | None, block_table: Tensor | None, batch: int, names: tuple[str, str]
) -> tuple[int, int]:
    """Check a dense or paged cache of `batch` sequences against `q` [_, H, ..., D], and return (Hkv, N)."""
    heads, size = q.shape[1], q.shape[-1]
    if k.dim() != 4:
        dims = "B, Hkv, N, D" if block_table is None else "pages, page_size, Hkv, D"
        raise InputError(f"{names[0]} must be [{dims}], not {list(k.shape)}")
    if block_table is not None:
        matches("block_table", block_table, q, torch.int32, (batch, length(block_table, -1)))
    shape = (batch if block_table is None else k.shape[0], k.shape[1], k.shape[2], size)
    dtype = k.dtype if k.dtype in _FP8 else q.dtype
    matches(names[0], k, q, dtype, shape)
    matches(names[1], v, q, dtype, shape)
    kv_heads, keys = key_shape(k, block_table)
    if kv_heads == 0 or heads % kv_heads:
        raise InputError(f"q's {heads} heads are not a multiple of {names[0]}'s {kv_heads}")
    if size == 0:
        raise InputError("the head size must be at least 1")
    return kv_heads, keys


def mass(mass: Tensor | None, q: Tensor, lines: int, keys: int) -> None:
    if mass is None:
        return
    matches("mass", mass, q, torch.float32, (lines, keys), (lines, q.shape[1], keys))
    steps = mass.stride()
    if 0 in steps and mass.numel() and any(n > 1 for step, n in zip(steps, mass.shape, strict=True) if not step):
        raise InputError("mass is added to in place, so it cannot be an expanded view")


def constant(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def as_float32(x: Tensor | None) -> Tensor | None:
    return None if x is None else constant(x).float()


def as_integers(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype not in (torch.int32, torch.int64):
        raise InputError(f"{name} must be int32 or int64, not {x.dtype}")
    return x.to(dtype)


def as_rows(name: str, x: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if x.dim() == 0:
        raise InputError(f"{name} must have at least one dimension")
    rows = constant(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if targets is None:
        return rows, None
    if targets.shape != x.shape[:-1]:
        raise InputError(f"targets must have shape {list(x.shape[:-1])}, not {list(targets.shape)}")
    return rows, as_integers("targets", targets, torch.int64).reshape(-1)


def scale(q: Tensor, given: float | None) -> float:
    if given is not None:
        return given
    return max(q.shape[-1], 1) ** -0.5 if q.dim() else 1.0
