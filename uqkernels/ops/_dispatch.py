"""Chooses the backend that runs a call.

An op's own module holds its "reference", "cpu" and "pieces" functions. "triton" and "flash" are modules with a function
for each op, and with `unsupported(op, *args)`, which gives the reason why they cannot run those arguments, or None.
"""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType
from typing import Any

import torch

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.ops import _extension

OPS: dict[str, ModuleType] = {}  # each op's module, filled in as it registers
NAMES = ("reference", "cpu", "triton")

# Fastest first. Only `backend=None` may pick "flash", which stands for flash-attn's and PyTorch's kernels, or
# "pieces", which is the reference in bounded memory.
_PREFERENCE = {"cpu": ("cpu", "reference"), "cuda": ("flash", "triton", "pieces")}


@functools.cache
def load(name: str) -> ModuleType | None:
    """The backend's module, imported at first use; None for Triton where it is not installed."""
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return None
    return importlib.import_module(f"uqkernels.ops.{name}")


def is_gpu(device: torch.device) -> bool:
    return "triton" in _PREFERENCE.get(device.type, ())


@functools.cache
def triton_runs(device: torch.device) -> bool:
    """Whether Triton's kernels run on this GPU. If they do not, the first call warns."""
    module = load("triton")
    reason = "Triton is not installed" if module is None else module.obstacle(device)
    if reason is not None:
        _warn_once(reason)
    return reason is None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"uqkernels is using plain PyTorch on this GPU, so scoring is slower. {reason}", stacklevel=1)


def check_name(backend: str | None) -> None:
    if backend is not None and backend not in NAMES:
        raise InputError(f"backend must be None or one of {', '.join(NAMES)}, not {backend!r}")


def has_kernel(op: str, backend: str) -> bool:
    """Whether the op was written for this backend. A new op needs only its reference."""
    return hasattr(load(backend) if backend == "triton" else OPS[op], op if backend == "triton" else backend)


def run(op: str, backend: str | None, *args: Any) -> Any:
    """Run `op` on the named backend, or on the fastest that supports `args`."""
    names = (backend,) if backend else _PREFERENCE.get(args[0].device.type, ("reference",))
    for name in names:
        if name in ("triton", "flash"):
            module = load(name)
            if (reason := "Triton is not installed" if module is None else module.unsupported(op, *args)) is None:
                return getattr(module, op)(*args)
        elif name == "cpu":
            if (reason := _extension.unsupported(args[0]) if hasattr(OPS[op], name) else "it has no kernel") is None:
                return OPS[op].cpu(*args)
        else:
            if name == "pieces":
                triton_runs(args[0].device)  # for its warning
            return getattr(OPS[op], name, OPS[op].reference)(*args)
    raise UnsupportedError(f"the {backend} backend cannot run {op}: {reason}")
