"""What takes the place of a fused block's `forward`, and decides at each call whether the kernels may run.

The block keeps its class, its children and its parameters, so its own `forward` can always run instead. It does
so whenever the kernels could not give the same result: with gradients, under autocast or a compiler, or once a
hook, an adapter or another dtype has come in. A block that has changed is examined again.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from uqkernels.hf import alterations, patching
from uqkernels.hf.fuse.weights import Weights
from uqkernels.ops import _library, cpu

_SUSPENDED = ContextVar("suspended", default=False)
_SAME_PROMPT = ContextVar("same_prompt", default=False)
_EXAMINING = threading.RLock()
_prompts = 0  # how many the fused blocks have met


class Plan(Protocol):
    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        """The block's output for a float32 `x` on the CPU, or None if these arguments need its own `forward`."""


Planner = Callable[[nn.Module, Weights], Plan | None]


@contextlib.contextmanager
def _raised(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Within the block, this thread runs every model as if it had not been fused."""
    with _raised(_SUSPENDED):
        yield


def same_prompt() -> contextlib.AbstractContextManager[None]:
    """Within the block, a call with many rows is not taken for a new prompt."""
    return _raised(_SAME_PROMPT)


class _Snapshot:
    """A block's modules, attributes, hooks and weights at one moment. Comparing them takes a few microseconds."""

    def __init__(self, block: nn.Module) -> None:
        # The block's own hooks and wrappers are left out: they surround its `forward`, and we replace only that.
        self._settings = {name: x for name, x in vars(block).items() if isinstance(x, int | float | str)}.items()
        self._inner = inner = [module for module in block.modules() if module is not block]
        self._live: list[Any] = [block._modules, block._parameters]
        for module in inner:
            self._live += [vars(module), module._modules, module._parameters]
            self._live += [module._forward_hooks, module._forward_pre_hooks]
        if (home := type(block).__module__).startswith("transformers."):  # it has functions such as the rotation
            self._live.append(vars(sys.modules[home]))
        self._then = list(map(dict, self._live))
        self._types: list[Any] = [type(block), *map(type, inner)]
        self._classes = list(set(self._types))
        self._forwards = [kind.forward for kind in self._classes]
        self._parameters = tuple(block.parameters())
        self.stamp = cpu.stamp(self._parameters)

    def holds(self, block: nn.Module) -> bool:
        try:  # Python compares by identity first
            same = self._live == self._then and self._settings <= vars(block).items()
        except Exception:  # a tensor or an array was replaced, and was then compared by value
            return False
        return (
            same
            and self._types == [type(block), *map(type, self._inner)]
            and self._forwards == [kind.forward for kind in self._classes]
            and self.stamp == cpu.stamp(self._parameters)
        )


class FusedForward(alterations.Equivalent):
    """Sits in a block's `__dict__` as its `forward`. A copy or a pickle of it makes its plan again at first use."""

    def __init__(self, block: nn.Module, planner: Planner | None, weights: Weights) -> None:
        self._block = weakref.ref(block)  # a cycle would keep a dropped model in memory until the next collection
        self._planner, self._weights = planner, weights
        self._state: tuple[_Snapshot, Plan | None] | None = None
        self._prompt = -1  # the count of prompts at its last call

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

    def _first_call_for_a_prompt(self, x: Tensor) -> bool:
        """The first block to get many rows again counts a new prompt for all, since the head may get only one row."""
        global _prompts
        if self._prompt == _prompts and x.dim() > 1 and x.shape[-2] > 1 and not _SAME_PROMPT.get():
            _prompts += 1
        last, self._prompt = self._prompt, _prompts
        return last != self._prompt

    def plan(self, thorough: bool = False) -> Plan | None:
        """How to run the block as it is now, or None if only its own `forward` can.

        `thorough` also looks for writes that PyTorch does not count, which takes too long for every decode step.
        """
        state = self._state
        block: Any = self._block()
        if state is not None and state[0].holds(block) and (not thorough or self._weights.edges_match()):
            return state[1]
        if self._planner is None or cpu.instruction_set() is None:
            return None
        with _EXAMINING, suspended(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            snapshot = _Snapshot(block)
            self._weights.keep_if(snapshot.stamp)
            plan = self._planner(block, self._weights) if snapshot.stamp else None
            if plan is None:
                self._weights.keep_if(None)
            self._state = snapshot, plan
        return plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _library.intercepted() and args and _suits_the_kernels(args[0]):
            plan = self.plan(thorough=self._first_call_for_a_prompt(args[0]))
            if plan is not None and (out := plan(*args, **kwargs)) is not None:
                return out
        block: Any = self._block()
        return type(block).forward(block, *args, **kwargs)


def _suits_the_kernels(x: Any) -> bool:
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
