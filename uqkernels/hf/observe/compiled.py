"""Observation under `torch.compile`: the hook that must precede it, and fixed buffers."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.errors import InputError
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


_PREPARED: weakref.WeakKeyDictionary[nn.Module, Buffers] = weakref.WeakKeyDictionary()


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
    _PREPARED[anatomy.model] = Buffers()


def buffers(model: Any, anatomy: Anatomy) -> Buffers | None:
    """None for a model that was not prepared, which must then not be compiled."""
    prepared = _PREPARED.get(anatomy.model)
    if prepared is None and runs_compiled(model, anatomy):
        raise not_prepared()
    return prepared
