"""Functions of tensors, replayed from CUDA graphs, each of which is first held to the function itself.

A graph is captured on zeros, and then replayed on the first real inputs beside a plain call. So a value that was
frozen into it, or work that a replay leaves out, shows at once. The function then goes on running without a graph.
"""

import collections
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from uqkernels.engine.transfers import to_host

Result = TypeVar("Result")

# A replay runs the same kernels as a plain call, except that cuBLAS may choose others on another stream.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}

# While one thread captures, PyTorch refuses to draw random numbers on the GPU for any other.
CAPTURING = threading.RLock()


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Any


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if isinstance(x, Tensor)]


def distance(found: Tensor, expected: Tensor) -> Tensor:
    """The norm of their difference, as a share of `expected`'s. Where `expected` is not finite, nothing counts."""
    finite = expected.isfinite()
    difference, size = (x.where(finite, 0).norm() for x in (found.float() - expected.float(), expected.float()))
    return difference / size.clamp(min=1e-30)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class Graphs:
    """The graphs of one model on one device. They share their memory, so the caller runs one at a time.

    Attributes:
        frozen: capture nothing more. What has no graph yet then runs without one.
        most: beyond this many, the least recently used is dropped.
    """

    def __init__(self) -> None:
        self.frozen, self.most = False, 128.0
        self._graphs: collections.OrderedDict[Hashable, _Graph] = collections.OrderedDict()
        self._failed: set[str] = set()
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._pool: tuple[Any, Any] | None = None  # the stream that captures, and the graphs' memory

    def clear(self) -> None:
        """Drop every graph, since some memory that they use has moved."""
        self._graphs.clear()
        self._pool, self.frozen = None, False

    def works_for(self, name: str) -> bool:
        return name not in self._failed

    def run(self, name: str, key: Hashable, work: Callable[..., Result], *inputs: Any) -> Result:
        """`work(*inputs)`. The next call may overwrite the result.

        `name` says what it is, for a warning. `key` must cover all that `work` depends on besides its arguments. It
        must do no harm to run `work` twice, or on zeros.
        """
        leaves, layout = tree_flatten(inputs)
        key = (name, key, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
        tensors = _tensors(leaves)
        if (graph := self._graphs.get(key)) is not None:
            self._graphs.move_to_end(key)
            return self._replay(graph, tensors)
        expected = work(*inputs)
        if self.frozen or name in self._failed:
            return expected

        def on(fixed: list[Tensor]) -> Result:
            given = iter(fixed)
            return work(*tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], layout))

        try:
            graph = self._capture(self._shared("input", tensors), on, expected)
            _compare(self._replay(graph, tensors), expected, tensors)
        except Exception as error:
            self._failed.add(name)
            # A pool that has lost its only graph cannot be used again.
            self._pool = None
            warnings.warn(f"{name} runs without a CUDA graph, and so more slowly: {first_line(error)}", stacklevel=1)
            return work(*inputs)  # The replay may have written wrong keys.
        self._graphs[key] = graph
        if len(self._graphs) > self.most:
            self._graphs.popitem(last=False)
        return graph.outputs

    def _replay(self, graph: _Graph, tensors: list[Tensor]) -> Any:
        for fixed, x in zip(graph.inputs, tensors, strict=True):
            fixed.copy_(x)
        graph.replay()
        return graph.outputs

    def _shared(self, role: str, tensors: list[Tensor]) -> list[Tensor]:
        """Zeroed buffers like `tensors`. Graphs with the same shapes have the same ones."""
        buffers = []
        with torch.inference_mode(False):  # or they could not be written to outside it
            for place, x in enumerate(tensors):
                if (buffer := self._buffers.get(key := (role, place, x.shape, x.dtype))) is None:
                    buffer = self._buffers[key] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                buffers.append(buffer.zero_())
        return buffers

    def _capture(self, inputs: list[Tensor], work: Callable[[list[Tensor]], Any], like: Any) -> _Graph:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time.
        outputs, graph = self._shared("output", _tensors(like)), torch.cuda.CUDAGraph()
        self._pool = side, pool = self._pool or (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        # A first capture under inference mode would leave the generator with state that no later one may write to.
        with CAPTURING, torch.inference_mode(False), torch.no_grad(), _on_stream(side):
            work(inputs)  # cuBLAS allocates a workspace for each stream, which must not happen in a capture.
            side.synchronize()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for fixed, x in zip(outputs, _tensors(work(inputs)), strict=True):
                    fixed.copy_(x)
            except BaseException:
                _abandon(graph, pool)
                raise
            graph.capture_end()
        given = iter(outputs)
        return _Graph(graph.replay, inputs, tree_map_only(Tensor, lambda _: next(given), like))


def _abandon(graph: Any, pool: Any) -> None:
    """End a failed capture. PyTorch may raise before it has told its allocator and its generator that it is over."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # Some versions have done it.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        another = torch.cuda.CUDAGraph()  # The end of any capture frees the generator.
        another.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        another.capture_end()


@contextlib.contextmanager
def _on_stream(side: Any) -> Iterator[None]:
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(side)


def _compare(replayed: Any, expected: Any, inputs: list[Tensor]) -> None:
    pairs = [pair for pair in zip(_tensors(replayed), _tensors(expected), strict=True) if pair[1].is_floating_point()]
    tolerance = max(_TOLERANCE.get(x.dtype, 0.0) for x in (*_tensors(expected), *inputs))
    (error,) = to_host(torch.stack([distance(*pair) for pair in pairs]).max())
    if not error <= tolerance:
        raise ArithmeticError(f"a replay is {float(error):.2g} away from a plain call")
