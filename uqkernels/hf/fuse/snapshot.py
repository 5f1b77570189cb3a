"""Telling, in microseconds, whether a block of a model is still as it was when it was examined."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def _stamp(tensors: Sequence[Tensor]) -> list[Any]:
    """It changes when one of them moves, or gets a write that PyTorch counts. One through `.data` does not count."""
    return [(x.data_ptr(), x.dtype, x.shape, x.stride(), 0 if x.is_inference() else x._version) for x in tensors]


def is_plain(block: nn.Module) -> bool:
    """Whether all its weights are ordinary tensors in memory, and not quantised, sparse or offloaded ones."""
    return all(type(x) is nn.Parameter and x.layout is torch.strided and not x.is_meta for x in block.parameters())


class Snapshot:
    """A block's modules, attributes, hooks and weights at one moment.

    The block's own hooks and wrappers are left out. It does not keep the block alive.
    """

    def __init__(self, block: nn.Module) -> None:
        self._settings = {name: x for name, x in vars(block).items() if isinstance(x, int | float | str)}.items()
        self._inner = inner = [module for module in block.modules() if module is not block]
        self._live: list[Any] = [block._modules, block._parameters]
        for module in inner:
            self._live += [vars(module), module._modules, module._parameters, module._buffers]
            self._live += [module._forward_hooks, module._forward_pre_hooks]
        if (home := type(block).__module__).startswith("transformers."):  # it has functions such as the rotation
            self._live.append(vars(sys.modules[home]))
        self._then = list(map(dict, self._live))
        self._types: list[Any] = [type(block), *map(type, inner)]
        self._classes = list(set(self._types))
        self._forwards = [kind.forward for kind in self._classes]
        self._parameters = tuple(block.parameters()) if is_plain(block) else ()
        self.stamp = _stamp(self._parameters)

    def holds(self, block: nn.Module) -> bool:
        try:  # Python compares by identity first
            same = self._live == self._then and self._settings <= vars(block).items()
        except Exception:  # a tensor or an array was replaced, and was then compared by value
            return False
        return (
            same
            and self._types == [type(block), *map(type, self._inner)]
            and self._forwards == [kind.forward for kind in self._classes]
            and self.stamp == _stamp(self._parameters)
        )
