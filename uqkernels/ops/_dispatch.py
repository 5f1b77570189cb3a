"""Chooses the backend that runs a call.

A backend is a module with one function for each op, with the signatures in `reference.py`. It also has
`unsupported(op, *args)`, which returns the reason why it cannot run those arguments, or None if it can.
"""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType
from typing import Any

import torch

from uqkernels.errors import InputError, UnsupportedError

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


def run(op: str, backend: str | None, *args: Any) -> Any:
    """Run `op` on the named backend, or on the fastest that supports `args`."""
    names = (backend,) if backend else _PREFERENCE.get(args[0].device.type, ("reference",))
    for name in names:
        module = load(name)
        reason = "Triton is not installed" if module is None else module.unsupported(op, *args)
        if reason is None:
            if name == "pieces":
                triton_runs(args[0].device)  # for its warning
            return getattr(module, op)(*args)
    raise UnsupportedError(f"the {backend} backend cannot run {op}: {reason}")
