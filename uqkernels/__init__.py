"""Uncertainty scores for vision-language models, on fused kernels."""

from uqkernels import ops
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.hf import backend as _backend

__version__ = "0.1.0"

__all__ = ["InputError", "UQKernelsError", "UnsupportedError", "ops"]

_backend.register()
