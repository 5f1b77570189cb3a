"""What takes the place of a fused block's `forward`, and decides at each call whether the kernels may run.

The block keeps its class, its children and its parameters, so its own `forward` can always run instead. It does
so whenever the kernels could not give the same result: with gradients, under autocast or a compiler, or once a
hook, an adapter or another dtype has come in. A block that has changed is examined again.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from uqkernels.hf import alterations, patching
from uqkernels.hf.fuse import requests
from uqkernels.hf.fuse.snapshot import Snapshot, is_plain
from uqkernels.hf.fuse.weights import Weights
from uqkernels.ops import _extension, _library

_SUSPENDED = ContextVar("suspended", default=False)
_EXAMINING = threading.RLock()


class Plan(Protocol):
    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        """The block's output for a float32 `x` on the CPU, or None if these arguments need its own `forward`."""


Planner = Callable[[nn.Module, Weights], Plan | None]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Within the block, this thread runs every model as if it had not been fused."""
    token = _SUSPENDED.set(True)
    try:
        yield
    finally:
        _SUSPENDED.reset(token)


def is_suspended() -> bool:
    return _SUSPENDED.get()


def _in_float32(block: nn.Module) -> bool:
    """Whether its parameters are all float32 vectors or matrices on the CPU."""
    suits = (x.is_cpu and x.dtype is torch.float32 and x.dim() in (1, 2) and x.numel() for x in block.parameters())
    return is_plain(block) and all(suits)


class FusedForward(alterations.Equivalent):
    """Sits in a block's `__dict__` as its `forward`. A copy or a pickle of it makes its plan again at first use."""

    def __init__(self, block: nn.Module, planner: Planner | None, weights: Weights) -> None:
        self._block = weakref.ref(block)  # a cycle would keep a dropped model in memory until the next collection
        self._planner, self._weights = planner, weights
        self._state: tuple[Snapshot, Plan | None] | None = None
        self._compared_at = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._block(), self._planner, Weights(self._weights.narrow))

    @property
    def __wrapped__(self) -> Any:
        """The block's own `forward`. transformers reads signatures, and `inspect` follows this name."""
        block: Any = self._block()
        return type(block).forward.__get__(block)

    def retire(self) -> None:
        """Only pass calls on from now on, in case someone has wrapped this object and still calls it."""
        self._planner, self._weights, self._state = None, Weights(narrow=False), None

    def plan(self, for_copies: bool = True) -> Plan | None:
        """How to run the block as it is now, or None if only its own `forward` can.

        With `for_copies`, those are compared with the weights, if a request has started since they last were.
        """
        started, state = requests.started(), self._state
        block: Any = self._block()
        if state is not None and state[0].holds(block):
            if not for_copies or started == self._compared_at:
                return state[1]
            if self._weights.are_current():
                self._compared_at = started
                return state[1]
        if self._planner is None or _extension.instruction_set() is None:
            return None
        with _EXAMINING, suspended(), requests.same_request(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            snapshot = Snapshot(block)
            self._weights.keep_if(snapshot.stamp)
            plan = self._planner(block, self._weights) if _in_float32(block) else None
            if plan is None:
                self._weights.keep_if(None)
            self._state, self._compared_at = (snapshot, plan), started
        return plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _library.intercepted() and args and suits_the_kernels(args[0]):
            plan = self.plan(requests.reads_copies())
            if plan is not None and (out := plan(*args, **kwargs)) is not None:
                return out
        block: Any = self._block()
        return type(block).forward(block, *args, **kwargs)


def suits_the_kernels(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.dtype is torch.float32
        and x.is_cpu
        and x.layout is torch.strided
        and not (x.is_nested or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not (_SUSPENDED.get() or alterations.global_hooks())
    )


def fused_forward(module: nn.Module) -> FusedForward | None:
    own = patching.instance_method(module, "forward")
    return own if isinstance(own, FusedForward) else None
