"""Uncertainty scores for vision-language models, on fused kernels.

Importing this package loads neither torch nor transformers. Each public name is imported when it is first used.
`torch.ops.uqkernels` and the "uqkernels" attention backend are registered as soon as their library is imported,
whether that happens before this import or after it.
"""

import importlib
from typing import TYPE_CHECKING

import wrapt

from uqkernels import _lazy
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError

if TYPE_CHECKING:
    from uqkernels import ops
    from uqkernels import tlc as tlc
    from uqkernels.claims.claim import Claim
    from uqkernels.fields.shape import fields_question
    from uqkernels.hf.fuse.api import fuse, unfuse
    from uqkernels.tlc import TLCConfig, caption, describe, token_confidence
    from uqkernels.vauq.answer import Answer
    from uqkernels.vauq.api import generate, observe, prepare, score
    from uqkernels.vauq.calibration import Calibration
    from uqkernels.vauq.config import VAUQConfig, preset
    from uqkernels.vauq.configured import ConfiguredModel, load
    from uqkernels.vauq.heatmap import heatmap
    from uqkernels.vauq.parts import Part, Parts
    from uqkernels.view.api import show
else:
    __getattr__, __dir__ = _lazy.attach(
        __name__,
        {
            "claims.claim": ["Claim"],
            "fields.shape": ["fields_question"],
            "hf.fuse.api": ["fuse", "unfuse"],
            "tlc": ["TLCConfig", "caption", "describe", "token_confidence"],
            "vauq.answer": ["Answer"],
            "vauq.api": ["generate", "observe", "prepare", "score"],
            "vauq.calibration": ["Calibration"],
            "vauq.config": ["VAUQConfig", "preset"],
            "vauq.configured": ["ConfiguredModel", "load"],
            "vauq.heatmap": ["heatmap"],
            "vauq.parts": ["Part", "Parts"],
            "view.api": ["show"],
        },
        submodules=["ops", "tlc"],
    )

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "Calibration",
    "Claim",
    "ConfiguredModel",
    "InputError",
    "Part",
    "Parts",
    "TLCConfig",
    "UQKernelsError",
    "UnsupportedError",
    "VAUQConfig",
    "caption",
    "describe",
    "fields_question",
    "fuse",
    "generate",
    "heatmap",
    "load",
    "observe",
    "ops",
    "prepare",
    "preset",
    "score",
    "show",
    "token_confidence",
    "unfuse",
]

# Each of these two modules registers itself as it is imported. If it is the one that is importing the library, the
# hook finds it half imported and does nothing, and the module then finishes the job.
wrapt.register_post_import_hook(lambda _: importlib.import_module("uqkernels.ops"), "torch")
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("uqkernels.hf.backend"), "transformers.modeling_utils"
)
