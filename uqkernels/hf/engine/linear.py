"""Giving a decoder's linear layers to the CPU kernel, which beats BLAS when the rows are few.

`forward` is shadowed on each plain `nn.Linear` while some thread asks for it, and is the stock one for all other
threads. A `TorchFunctionMode` would touch no module, but it sends every operator of a pass through Python.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels.ops import cpu


@dataclass
class Products:
    """With `unread` set to (B, Q, n), the first n rows of an input [B, Q, K] are not computed, and give zeros."""

    unread: tuple[int, int, int] = (0, 0, 0)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        skipped = self.unread[2] if x.shape[:-1] == self.unread[:2] else 0
        x = x[:, skipped:] if skipped else x
        out = cpu.linear(x, weight, bias) if cpu.suits_linear(x, weight, bias) else F.linear(x, weight, bias)
        return F.pad(out, (0, 0, skipped, 0)) if skipped else out


class _Thread(threading.local):
    products: Products | None = None


_THREAD = _Thread()
_LOCK = threading.Lock()
_USERS: collections.Counter[nn.Linear] = collections.Counter()


@dataclass
class _Forward:
    layer: nn.Linear

    def __call__(self, input: Tensor) -> Tensor:
        products = None if torch.compiler.is_compiling() or torch.is_grad_enabled() else _THREAD.products
        return (products or F.linear)(input, self.layer.weight, self.layer.bias)


@contextlib.contextmanager
def few_row_products(module: nn.Module) -> Iterator[Products]:
    """In force for this thread, on those of `module`'s linear layers that are on the CPU and are not wrapped."""
    on_cpu = next(module.parameters()).is_cpu
    layers = [x for x in module.modules() if type(x) is nn.Linear] if on_cpu else []
    with _LOCK:
        layers = [x for x in layers if isinstance(vars(x).setdefault("forward", _Forward(x)), _Forward)]
        _USERS.update(layers)
    outer, products = _THREAD.products, Products()
    try:
        _THREAD.products = products
        yield products
    finally:
        _THREAD.products = outer
        with _LOCK:
            _USERS.subtract(layers)
            for layer in layers:
                if not _USERS[layer]:
                    del _USERS[layer], vars(layer)["forward"]
