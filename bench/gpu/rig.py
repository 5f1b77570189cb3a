"""What the steps share: the device, CUDA graphs, interleaved timing and the check before each timing."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.timing import Race, seconds
from uqkernels.ops import _dispatch

T = TypeVar("T")
Work = Callable[[], object]
Timer = Callable[[], float]
Measurements = Iterator[tuple[str, Callable[[], dict[str, Any]]]]

_COLD_BYTES = 256 << 20  # several times any L2 cache
_WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "lift_fresh")  # The last is torch.tensor.


class _NoWaiting(TorchDispatchMode):
    """Stands in for a graph's capture on the CPU, by refusing what would wait for a GPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.partition(".")[0] in _WAITS:
            raise RuntimeError(f"{func} would wait for the device, which a CUDA graph cannot capture")
        return func(*args, **kwargs or {})


class Rig:
    def __init__(self, rehearse: bool) -> None:
        self.rehearse = rehearse
        self.device = "cpu" if rehearse else "cuda"

    def pick(self, real: T, rehearsal: T) -> T:
        return rehearsal if self.rehearse else real

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def copies(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Enough copies that, used in turn, each has left the cache before it is used again."""
        count = self.pick(min(256, -(-_COLD_BYTES // sum(x.nbytes for x in tensors))), 1)
        return [tensors, *(tuple(x.clone() for x in tensors) for _ in range(count - 1))]

    def capture(self, work: Work) -> Work:
        """`work` as a CUDA graph's replay. `work` runs once beforehand, which compiles its kernels."""
        if self.rehearse:
            with _NoWaiting():
                work()
            return work
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        graph.inputs = work  # A graph holds only addresses, so something must keep the tensors alive.
        return graph.replay

    def graphed(self, function: Callable[..., object], inputs: Sequence[tuple[Any, ...]] = ((),)) -> Timer:
        """Times one call of `function` from a graph that goes through all of `inputs`."""
        calls = list(inputs) * self.pick(-(-8 // len(inputs)), 1)

        def work() -> None:
            for arguments in calls:
                function(*arguments)

        replay = self.capture(work)
        return lambda: seconds(replay, self.pick(4, 1)) / len(calls)

    def eager(self, work: Work, calls: int = 1) -> Timer:
        return lambda: seconds(work, self.pick(calls, 1))

    def timing(self) -> contextlib.AbstractContextManager[object]:
        """A rehearsal's checks have been through the interpreter, so what is only timed need not go again."""
        skips = self.rehearse and triton.knobs.runtime.interpret
        return mock.patch.dict(_dispatch._PREFERENCE, {"cpu": ("reference",)} if skips else {})

    def race(self, timers: Mapping[str, Timer], rounds: int = 7) -> dict[str, float]:
        contest = Race(timers)
        with self.timing():
            if not self.rehearse:
                contest.warm_up()
            for _ in range(self.pick(rounds, 1)):
                contest.round()
        return contest.medians()

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written, a second."""
        source = self.randn(self.pick(1 << 30, 1 << 16))
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.race({"copy": self.eager(lambda: target.copy_(source), 8)})["copy"]

    def peak_bytes(self, work: Work) -> int | None:
        """The most memory that `work` holds beyond what is held already."""
        if self.rehearse:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def verdict(self, met: bool) -> bool | None:
        return self.pick(met, None)


def check(actual: Sequence[Tensor], expected: Sequence[Tensor], bound: float) -> float:
    """The largest relative error in norm among the pairs. Raises beyond `bound`: a wrong kernel is not timed."""
    pairs = [(a.double(), b.double()) for a, b in zip(actual, expected, strict=True)]
    error = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
    if not error <= bound:
        raise AssertionError(f"the result is off by {error:.3g}, where {bound:.3g} is allowed")
    return error
