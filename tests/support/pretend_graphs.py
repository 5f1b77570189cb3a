"""Streams, events and CUDA graphs for the pretend devices in `pretend.py`.

A pretend graph has the two properties that make real ones hard to use. A replay runs no Python, so every number that
an operator was given stays as it was at the capture. And it uses the same memory each time, whatever that holds now.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`."""

    supports_higher_order_operators = True  # Compiled code wraps an operator that writes to its argument in one.

    def __init__(self, captured: list["Graph"]) -> None:
        super().__init__()
        self._captured = captured
        self.capturing, self.replays = False, 0
        # Each operator, with its arguments, and the results that it allocated by their place among all its results.
        self.calls: list[tuple[Any, Any, Any, dict[int, Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {_address(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        results = enumerate(tree_leaves(result))
        new = {place: x for place, x in results if isinstance(x, Tensor) and _address(x) not in given}
        if new or func._schema.is_mutable:  # Such a wrapper has no schema, and always returns a new tensor.
            self.calls.append((func, args, kwargs or {}, new))
        return result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So `torch.compile` runs its compiled code in a capture. Only backends that call operators can be replayed."""
        return True

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        self._captured.append(self)
        self.capturing = True
        self.__enter__()

    def capture_end(self) -> None:
        self.__exit__(None, None, None)
        self.capturing = False
        with torch.inference_mode():  # A real capture computes nothing.
            for x in (x for *_, new in self.calls for x in new.values() if x.is_floating_point()):
                x.fill_(torch.nan)

    def replay(self) -> None:
        self.replays += 1
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for func, args, kwargs, new in self.calls:
                results = tree_leaves(func(*args, **kwargs))
                for place, x in new.items():
                    x.copy_(results[place])


class _Stream:
    """The pretend devices finish each call at once, so there is nothing to put in order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    wait_stream = wait_event = wait = record = __init__


def replacements(wait: Callable[[str], None], graphs: list[Graph]) -> dict[str, Any]:
    """What to put in `torch.cuda`. Each graph is added to `graphs` when its capture starts."""

    class Stream(_Stream):
        def synchronize(self) -> None:
            wait("synchronize")

    @contextlib.contextmanager
    def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
        wait("synchronize")
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    return {
        "Stream": Stream,
        "Event": Stream,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": lambda: Graph(graphs),
        "graph": capture,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: any(graph.capturing for graph in graphs),
    }
