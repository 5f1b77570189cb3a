"""The C++ extension that is built from `csrc/`. Its kernels copy no input."""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

# Imported after torch, so that it joins PyTorch's OpenMP threads and starts none of its own.
kernels: Any
try:
    kernels, _missing = importlib.import_module("uqkernels.ops._C"), ""
except ImportError as error:
    kernels, _missing = None, f"the C++ extension is not available ({error})"

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}


def instruction_set() -> str | None:
    """The kernels in use ("avx512", "avx2", "neon" or "portable"), or None where they are not built."""
    return None if kernels is None else kernels.instruction_set


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"uqkernels: {_missing}, so the CPU runs the slower PyTorch reference. "
        "Install a C++17 compiler, then install uqkernels again.",
        RuntimeWarning,
        stacklevel=2,
    )


def unsupported(first: Tensor) -> str | None:
    if not first.is_cpu:
        return f"the tensors are on {first.device}"
    if kernels is None:
        _warn_once()
        return _missing
    return None
