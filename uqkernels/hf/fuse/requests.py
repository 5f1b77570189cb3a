"""When a fused block may read the 16-bit copies of its weights.

PyTorch does not count a write through `weight.data`, so only a comparison of every value finds it, and that takes
longer than a decode step. So the copies serve only what follows a prefill within one request: the steps of
`generate()`, and our own steps and side passes. They are compared at their first use in each. Any other call reads the
weights themselves.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import nn

_IN_A_STEP = ContextVar("in_a_step", default=False)
_SAME_REQUEST = ContextVar("same_request", default=False)
_started = 0


def start() -> None:
    global _started
    _started += not _SAME_REQUEST.get()


def started() -> int:
    """How many requests there have been. A copy that was last compared before the latest must be compared again."""
    return _started


def reads_copies() -> bool:
    return _SAME_REQUEST.get() or _IN_A_STEP.get()


@contextlib.contextmanager
def same_request() -> Iterator[None]:
    """For the passes that follow a prefill, and for a thread that owns its model."""
    token = _SAME_REQUEST.set(True)
    try:
        yield
    finally:
        _SAME_REQUEST.reset(token)


def _is_a_step_of_generate() -> bool:
    """Only the stack tells. The same arguments may be a caller's own step, or the prefill of another `generate()`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "transformers.generation.utils":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in ("_sample", "_beam_search")


def _enter_model(model: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _IN_A_STEP.set(is_step := _is_a_step_of_generate())
        if not is_step:
            start()


def _leave_model(model: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _IN_A_STEP.set(False)


def watch(model: nn.Module) -> None:
    """Have the forward passes of a model that generates say whether they are decode steps."""
    if _enter_model not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter_model)
        model.register_forward_hook(_leave_model, always_call=True)


def stop_watching(model: nn.Module) -> None:
    """By the hooks' functions, since a copy of the model has the hooks and not their handles."""
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_enter_model, _leave_model)]:
            del hooks[key]
            model._forward_hooks_always_called.pop(key, None)
