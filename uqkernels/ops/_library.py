"""Registers the ops as `torch.ops.uqkernels.*`, so that `torch.compile` and CUDA graphs see one opaque call each.

The arguments are checked behind the operator, so that no route reaches a kernel unchecked.
`Library.impl` is used because `torch.library.custom_op` costs several times as much a call. Even so,
PyTorch's dispatcher costs as much as a short decode kernel, so an eager call that nothing is tracing skips it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels.ops import _dispatch, _extension

_LIBRARY = torch.library.Library("uqkernels", "DEF")


_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str})


def intercepted() -> bool:
    """Whether a compiler, a tracer or a mode expects to see each operator that runs."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _unwatched(args: tuple[Any, ...]) -> bool:
    """Whether no compiler, tracer, profiler, mode or tensor subclass could tell that the dispatcher was skipped."""
    return not (intercepted() or not _PLAIN.issuperset(map(type, args)) or torch.autograd._profiler_enabled())


def direct(name: str, backend: str | None, *args: Any) -> Any:
    """The result of the shortcut `name` in `csrc/direct_calls.h`, which checks the arguments and runs the kernel.

    It is None if the usual route must take over: the op has no such shortcut, or this call does not suit it.
    """
    chosen = _dispatch._PREFERENCE["cpu"][0] if backend is None else backend
    suits = chosen == "cpu" and type(args[0]) is Tensor and args[0].is_cpu
    if not suits or intercepted() or torch.autograd._profiler_enabled():
        return None
    shortcut = getattr(_extension.kernels, name, None)
    return shortcut and shortcut(*args)


def operator(signature: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an op under its module's name. `fake` gives empty results of the right shapes, for tracing."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__module__.rpartition(".")[2]
        _dispatch.OPS[name] = sys.modules[function.__module__]
        _LIBRARY.define(name + signature)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"uqkernels::{name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops.uqkernels, name).default

        def call(*args: Any) -> Any:
            return function(*args) if _unwatched(args) else registered(*args)

        return call

    return register
