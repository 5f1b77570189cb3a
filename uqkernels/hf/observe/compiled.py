"""Observation under `torch.compile`: the hook that must precede it, fixed buffers, and the side pass's graphs."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.errors import InputError
from uqkernels.hf.engine.graphs import CompiledPasses, Graphs
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.observe import hooks


class Buffers:
    """Float32 tensors, each lent to one observation at a time, so that a CUDA graph meets the same ones again."""

    def __init__(self) -> None:
        self._free: dict[tuple[Any, ...], list[Tensor]] = collections.defaultdict(list)

    def take(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        try:
            return self._free[shape, device].pop().zero_()
        except IndexError:
            with torch.inference_mode(False):
                buffer = torch.zeros(shape, dtype=torch.float32, device=device)
            torch._dynamo.mark_static_address(buffer)
            return buffer

    def give_back(self, buffer: Tensor) -> None:
        self._free[tuple(buffer.shape), buffer.device].append(buffer)


_PREPARED: weakref.WeakKeyDictionary[nn.Module, tuple[Buffers, Graphs]] = weakref.WeakKeyDictionary()


def _is_compiled(module: nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def runs_compiled(model: Any, anatomy: Anatomy) -> bool:
    """Whether the user has compiled the model, as opposed to leaving that to `generate`."""
    return any(map(_is_compiled, (model, anatomy.model, anatomy.decoder)))


def not_prepared() -> InputError:
    return InputError(
        "the model is compiled and was not prepared: call uq.prepare(model) before torch.compile "
        "(generate() compiles by itself with a static cache on a GPU, unless disable_compile=True)"
    )


def prepare(model: Any) -> None:
    anatomy = examine(model)
    if anatomy.model in _PREPARED:
        return
    if runs_compiled(model, anatomy):
        raise InputError("uq.prepare must come before torch.compile, which would skip its hook")
    hooks.hook_decoder(anatomy.decoder)
    _PREPARED[anatomy.model] = (Buffers(), Graphs())


def buffers(model: Any, anatomy: Anatomy) -> Buffers | None:
    """None for a model that was not prepared, which must then not be compiled."""
    prepared = _PREPARED.get(anatomy.model)
    if prepared is None and runs_compiled(model, anatomy):
        raise not_prepared()
    return prepared and prepared[0]


def passes(anatomy: Anatomy, backend: Any) -> CompiledPasses | None:
    """For a prepared model. None with adapters or quantised weights, whose state a graph's key would not cover."""
    if hasattr(anatomy.model, "peft_config") or getattr(anatomy.model, "hf_quantizer", None) is not None:
        return None
    weights = [x for own in anatomy.decoder.modules() for x in (*own._parameters.values(), *own._buffers.values())]
    backend = "aot_eager" if backend == "cudagraphs" else backend  # We capture the graphs ourselves.
    return CompiledPasses(_PREPARED[anatomy.model][1], backend, [x for x in weights if x is not None])
