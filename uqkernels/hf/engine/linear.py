"""Giving a decoder's linear layers to the CPU kernel, which beats BLAS when the rows are few.

Each plain `nn.Linear` has its `forward` overridden for the thread. A `TorchFunctionMode` would touch no module,
but it sends every operator of a pass through Python.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels.hf import patching
from uqkernels.ops import cpu

_STOCK_FORWARD = "torch.nn.modules.linear"


class Products:
    """The matrix products of one block of `few_row_products`."""

    def __init__(self) -> None:
        self._wanted: tuple[Tensor, int] | None = None

    def compute_only(self, rows: Tensor, count: int) -> None:
        """From now on, of an input [1, count, K], compute only `rows`. The others give zeros."""
        self._wanted = (rows, count) if len(rows) < count else None

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cpu.linear(x, weight, bias) if cpu.suits_linear(x, weight, bias) else F.linear(x, weight, bias)

    def forward(self, layer: nn.Linear, original: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return original(input)
        if self._wanted is None or input.shape[:-1] != (1, self._wanted[1]):
            return self.multiply(input, layer.weight, layer.bias)
        rows, count = self._wanted
        out = self.multiply(input[:, rows], layer.weight, layer.bias)
        return out.new_zeros(1, count, out.shape[-1]).index_copy_(1, rows, out)


@contextlib.contextmanager
def few_row_products(module: nn.Module) -> Iterator[Products]:
    """In force for this thread, on those of `module`'s linear layers that are on the CPU and are not wrapped."""
    applies = next(module.parameters()).is_cpu and nn.Linear.forward.__globals__["__name__"] == _STOCK_FORWARD
    layers = [x for x in module.modules() if type(x) is nn.Linear] if applies else []
    products = Products()
    with patching.override_all(
        (layer, "forward", functools.partial(products.forward, layer))
        for layer in layers
        if patching.instance_method(layer, "forward") is None
    ):
        yield products
