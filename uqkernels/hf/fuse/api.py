"""Swapping the fused blocks in and out."""

from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from transformers import GenerationMixin

from uqkernels.errors import InputError
from uqkernels.hf.fuse import recognition, requests, stack
from uqkernels.hf.fuse.forward import FusedForward, fused_forward
from uqkernels.hf.fuse.memory import memory_limit
from uqkernels.hf.fuse.weights import Weights
from uqkernels.hf.loop.memory import forget_memory
from uqkernels.ops import _extension

Model = TypeVar("Model")

# The float32 weights and their 16-bit copies together may take this share of the memory.
_MOST_MEMORY = 0.75


def _module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a PyTorch model, not {type(model).__name__}")
    return model


def _copies_fit(model: nn.Module) -> bool:
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return 1.5 * weights <= _MOST_MEMORY * memory_limit()


def _swap(module: nn.Module, narrow: bool) -> None:
    """Fuse `module` whole if it is a known block, and otherwise look among its children."""
    if fused_forward(module) is not None or recognition.belongs_to_another_library(module):
        return
    if recognition.may_be_a_block(module):
        forward = FusedForward(module, recognition.plan, Weights(narrow))
        if forward.plan() is not None:
            vars(module)["forward"] = forward
            return
    for child in module.children():
        _swap(child, narrow)


def fuse(model: Model, *, narrow: bool = True) -> Model:
    """Run the standard blocks of a model through fused kernels, and return the same model.

        model = uq.fuse(AutoModelForImageTextToText.from_pretrained(name, dtype="float32"))

    On a CPU that takes a model in float32. On a GPU it applies to the decoder's layers in `uq.generate` and the calls
    that are built on it, and the weights are read where they are.

    A block is swapped only once it has given the same output both ways. Blocks that are not recognised, or that have
    hooks or adapters, stay as they are. The model's own parameters and modules are not changed, and `unfuse` undoes
    the swap.

    Args:
        narrow: on a CPU, keep a 16-bit copy of each weight that is exact in 16 bits, as most checkpoints' are.
            Decoding then reads half as many bytes, and the weights take half as much memory again. No copies are made
            if the total would pass three quarters of the memory that this process may use.
    """
    module = _module(model)
    # compressed-tensors rewraps every layer's `forward` as it unpacks the weights, and fails on one of ours.
    compressed = any("quantization_scheme" in vars(layer) for layer in module.modules())
    if _extension.instruction_set() is not None and not compressed:
        _swap(module, narrow and _copies_fit(module))
    for part in module.modules():
        stack.allow(part)
        if isinstance(part, GenerationMixin) and any(fused_blocks(part)):
            requests.watch(part)
    return model


def fused_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, FusedForward]]:
    return ((module, forward) for module in model.modules() if (forward := fused_forward(module)) is not None)


def unfuse(model: Model) -> Model:
    """Undo `fuse`, free its copies of the weights and any cache kept on a GPU, and return the same model."""
    for module, forward in fused_blocks(_module(model)):
        forward.retire()
        if vars(module)["forward"] is forward:
            del vars(module)["forward"]
    for module in _module(model).modules():
        stack.forbid(module)
        requests.stop_watching(module)
        forget_memory(module)
    return model
