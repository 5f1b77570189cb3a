"""Telling when a request starts, which is when each 16-bit copy is compared with its weight.

PyTorch does not count a write through `weight.data`, so only a comparison of every value finds it. That takes longer
than a decode step. So it is left out for the steps that go on from a cache, and for nothing else.
"""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.hf.models.anatomy import CACHE

_IN_A_STEP = ContextVar("in_a_step", default=False)
_SAME_REQUEST = ContextVar("same_request", default=False)
_CACHES: weakref.WeakSet[Any] = weakref.WeakSet()
_started = 0


def started() -> int:
    """How many requests there have been. A copy that was last compared before the latest must be compared again."""
    return _started


def goes_on(x: Tensor) -> bool:
    """Whether a block's call with `x` belongs to a request that has already started."""
    return _SAME_REQUEST.get() or (_IN_A_STEP.get() and (x.dim() < 3 or x.shape[-2] == 1))


@contextlib.contextmanager
def same_request() -> Iterator[None]:
    """For the passes that follow a prefill, and for a thread that owns its model."""
    token = _SAME_REQUEST.set(True)
    try:
        yield
    finally:
        _SAME_REQUEST.reset(token)


def _enter_model(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    global _started
    if torch.compiler.is_compiling() or _SAME_REQUEST.get():
        return
    cache, tokens = kwargs.get(CACHE), kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    is_step = hasattr(cache, "update") and cache in _CACHES and isinstance(tokens, Tensor) and tokens.shape[-1] == 1
    if hasattr(cache, "update"):
        _CACHES.add(cache)
    _started += not is_step
    _IN_A_STEP.set(is_step)


def _leave_model(model: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _IN_A_STEP.set(False)


def watch(model: nn.Module) -> None:
    """Have the forward passes of a model that generates say whether they are decode steps."""
    if _enter_model not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter_model, with_kwargs=True)
        model.register_forward_hook(_leave_model, always_call=True)


def stop_watching(model: nn.Module) -> None:
    """By the hooks' functions, since a copy of the model has the hooks and not their handles."""
    for hooks, options, ours in (
        (model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs, _enter_model),
        (model._forward_hooks, model._forward_hooks_always_called, _leave_model),
    ):
        for key in [key for key, hook in hooks.items() if hook is ours]:
            del hooks[key], options[key]
