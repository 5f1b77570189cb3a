"""Uncertainty scores for vision-language models, on fused kernels."""

from uqkernels import ops
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.hf import backend as _backend
from uqkernels.tlc import TLCConfig, caption, token_confidence
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.api import generate, observe, prepare, score
from uqkernels.vauq.calibration import Calibration
from uqkernels.vauq.config import VAUQConfig, preset
from uqkernels.vauq.heatmap import heatmap
from uqkernels.vauq.parts import Part, Parts

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "Calibration",
    "InputError",
    "Part",
    "Parts",
    "TLCConfig",
    "UQKernelsError",
    "UnsupportedError",
    "VAUQConfig",
    "caption",
    "generate",
    "heatmap",
    "observe",
    "ops",
    "prepare",
    "preset",
    "score",
    "token_confidence",
]

_backend.register()
