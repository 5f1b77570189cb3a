"""The products of a side pass on a CPU: leaving out rows that nobody reads, and using our kernel where it beats BLAS.

Each plain `nn.Linear` has its `forward` overridden for the thread. A `TorchFunctionMode` would touch no module,
but it sends every operator of a pass through Python. The layers that `uq.fuse` has swapped whole need no override.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from uqkernels.hf import alterations, patching
from uqkernels.hf.fuse.blocks import READ_ROWS
from uqkernels.hf.fuse.forward import fused_forward
from uqkernels.hf.fuse.requests import same_request
from uqkernels.ops import cpu_layers


def multiply(layer: nn.Linear, x: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """What the layer's `forward` gives, by the fastest means."""
    weight, bias = layer.weight, layer.bias
    if not x.is_cpu or fused_forward(layer) is not None or not cpu_layers.suits_linear(x, weight, bias):
        return (forward or layer.forward)(x)
    product = cpu_layers.BoundLinear([weight], [bias], [len(weight)])
    return product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], len(weight))


def _forward(layer: nn.Linear, original: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return original(input)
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
