"""Uncertainty scores for vision-language models, on fused kernels.

Importing this package loads neither torch nor transformers. Each public name is imported when it is first used.
`torch.ops.uqkernels` and the "uqkernels" attention backend are registered as soon as their library is imported,
whether that happens before this import or after it.
"""

import importlib

import lazy_loader
import wrapt

# The names are listed in `__init__.pyi`, which type checkers read too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"

# Each of these two modules registers itself as it is imported. If it is the one that is importing the library, the
# hook finds it half imported and does nothing, and the module then finishes the job.
wrapt.register_post_import_hook(lambda _: importlib.import_module("uqkernels.ops"), "torch")
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("uqkernels.hf.backend"), "transformers.modeling_utils"
)
