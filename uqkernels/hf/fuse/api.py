"""Swapping the fused blocks in and out."""

import os
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from uqkernels.errors import InputError
from uqkernels.hf.fuse import recognition
from uqkernels.hf.fuse.forward import FusedForward, fused_forward
from uqkernels.hf.fuse.weights import Weights
from uqkernels.ops import cpu

Model = TypeVar("Model")

# The float32 weights and their 16-bit copies together may take this share of the machine's memory.
_MOST_MEMORY = 0.75


def _module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a PyTorch model, not {type(model).__name__}")
    return model


def _copies_fit(model: nn.Module) -> bool:
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return 1.5 * weights <= _MOST_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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
    """Run the standard blocks of a float32 model on the CPU through fused kernels, and return the same model.

        model = uq.fuse(AutoModelForImageTextToText.from_pretrained(name, dtype="float32"))

    A block is swapped only once it has given the same output both ways. Blocks that are not recognised, that are
    not in float32 on the CPU, or that have hooks or adapters stay as they are. The model's own parameters and modules
    are not changed, and `unfuse` undoes the swap.

    Args:
        narrow: keep a 16-bit copy of each weight that is exact in 16 bits, as most checkpoints' are. Decoding then
            reads half as many bytes, and the weights take half as much memory again. No copies are made if the
            total would pass three quarters of the machine's memory.
    """
    module = _module(model)
    # compressed-tensors rewraps every layer's `forward` as it unpacks the weights, and fails on one of ours.
    compressed = any("quantization_scheme" in vars(layer) for layer in module.modules())
    if cpu.instruction_set() is not None and not compressed:
        _swap(module, narrow and _copies_fit(module))
    return model


def fused_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, FusedForward]]:
    return ((module, forward) for module in model.modules() if (forward := fused_forward(module)) is not None)


def unfuse(model: Model) -> Model:
    """Undo `fuse`, free its copies of the weights, and return the same model."""
    for module, forward in fused_blocks(_module(model)):
        forward.retire()
        if vars(module)["forward"] is forward:
            del vars(module)["forward"]
    return model
