"""A lone `nn.Linear` on our CPU kernel, wherever that beats BLAS.

`uq.fuse` gives a layer its `FusedLinear` for good. For a model that is not fused, `few_row_products` lends one to each
layer for the length of a side pass. A `TorchFunctionMode` would touch no module, but it sends every operator of a pass
through Python.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from uqkernels.hf import alterations, patching
from uqkernels.hf.fuse.forward import fused_forward, suits_the_kernels
from uqkernels.hf.fuse.requests import reads_copies, same_request
from uqkernels.ops import cpu_layers

# A side pass sets this to the only rows that it will read from here on, and to how many rows it has in all.
READ_ROWS: ContextVar[tuple[Tensor, int] | None] = ContextVar("read_rows", default=None)


@dataclass(frozen=True)
class FusedLinear:
    product: cpu_layers.BoundLinear
    width: int

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or kwargs or x.shape[-1:] != (self.width,) or not x.numel():
            return None
        if not (self.product.packed and reads_copies()) and not cpu_layers.beats_blas(x.numel() // self.width):
            return None
        return self.product(x.reshape(-1, self.width)).view(*x.shape[:-1], self.product.width)


def multiply(layer: nn.Linear, x: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """What the layer's `forward` gives, by the fastest means."""
    weight, out = layer.weight, None
    if fused_forward(layer) is None and suits_the_kernels(x) and cpu_layers.can_bind(weight, layer.bias):
        out = FusedLinear(cpu_layers.BoundLinear([weight], [layer.bias], [len(weight)]), weight.shape[1])(x)
    return (forward or layer.forward)(x) if out is None else out


def _forward(layer: nn.Linear, original: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    read = READ_ROWS.get()
    if read is None or input.shape[:-1] != (1, read[1]):
        return multiply(layer, input, original)
    rows, count = read
    out = multiply(layer, input[:, rows], original)
    return out.new_zeros(1, count, out.shape[-1]).index_copy_(1, rows, out)


class Products:
    """The matrix products of one block of `few_row_products`."""

    def __init__(self, on_cpu: bool = False) -> None:
        self._on_cpu = on_cpu

    def compute_only(self, rows: Tensor, count: int) -> None:
        """From now on, of an input [1, count, K], compute only `rows`. The others give zeros."""
        if self._on_cpu:
            READ_ROWS.set((rows, count) if len(rows) < count else None)


def _plain_linears(module: nn.Module) -> Iterator[nn.Linear]:
    fused = fused_forward(module) is not None
    if type(module) is nn.Linear:
        if (fused or patching.instance_method(module, "forward") is None) and not alterations.class_patched(module):
            yield module
    elif not fused:
        for child in module.children():
            yield from _plain_linears(child)


@contextlib.contextmanager
def few_row_products(module: nn.Module) -> Iterator[Products]:
    """In force for this thread, on those of `module`'s linear layers that are on the CPU and are not wrapped."""
    on_cpu = next(module.parameters()).is_cpu
    layers = dict.fromkeys(_plain_linears(module)) if on_cpu else ()
    token = READ_ROWS.set(None)
    try:
        methods = ((layer, "forward", functools.partial(_forward, layer)) for layer in layers)
        with same_request(), patching.override_all(methods):
            yield Products(on_cpu)
    finally:
        READ_ROWS.reset(token)
