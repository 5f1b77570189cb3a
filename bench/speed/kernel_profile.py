"""Where the time of a fused model goes, and the least that its products could take on this hardware."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from uqkernels.ops import _extension, cpu_layers

# For each product, where its arguments have the weights. The rows come first.
_WEIGHTS = {"linear": slice(5, 8), "linear_token_stats": slice(1, 2)}
_ATTENTION = ("attention", "try_attention", "try_packed_attention")


@contextlib.contextmanager
def profiled(limits: Mapping[str, float]) -> Iterator[dict[str, float]]:
    """Seconds in all, in the C++ `products` and in `attention`, filled in by the end of the block.

    `floor` adds up, for each product, the longer of its arithmetic and of reading its weights, at the `limits`.
    """
    seconds = dict.fromkeys(("all", "products", "attention", "floor"), 0.0)
    products: list[tuple[int, Any]] = []

    def timed(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = kernel(*args)
        seconds["products" if name in _WEIGHTS else "attention"] += time.perf_counter() - start
        if name in _WEIGHTS:
            products.append((args[0].shape[0], args[_WEIGHTS[name]]))
        return result

    def timed_layers(stack: cpu_layers.LayerStack, first: int, pages: Any, x: Any, *rest: Any) -> None:
        """Whole layers are one call, so their attention counts among the products."""
        start = time.perf_counter()
        run_layers(stack, first, pages, x, *rest)
        seconds["products"] += time.perf_counter() - start
        products.extend((len(x), own[2:5]) for layer in stack._weights[first : first + len(pages)] for own in layer[:4])

    run_layers = cpu_layers.LayerStack.run
    kernels = {
        name: functools.partial(timed, name, getattr(_extension.kernels, name)) for name in (*_WEIGHTS, *_ATTENTION)
    }
    with (
        mock.patch.multiple(_extension.kernels, **kernels),
        mock.patch.object(cpu_layers.LayerStack, "run", timed_layers),
    ):
        start = time.perf_counter()
        yield seconds
        seconds["all"] = time.perf_counter() - start
    for rows, weights in products:
        for weight in (weight for weight in weights if weight is not None):
            seconds["floor"] += max(2 * rows * weight.numel() / limits["flops"], weight.nbytes / limits["bytes"])
