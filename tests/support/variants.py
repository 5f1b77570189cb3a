"""Which variants of our kernels Triton compiles. With no GPU, they can be listed without being compiled."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from torch import Tensor

from tests.support.stand_ins import cpu_as_gpu
from tests.support.stub_driver import StubDriver
from uqkernels.ops import _dispatch


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Lists each variant that this process meets for the first time, whether or not Triton has it on disk."""
    names: list[str] = []
    runtime = triton.knobs.runtime
    before, runtime.jit_post_compile_hook = runtime.jit_post_compile_hook, lambda fn, **_: names.append(fn.name)
    try:
        yield names
    finally:
        runtime.jit_post_compile_hook = before


def _launch_and_compute(launcher: Callable[..., Any], compute: Callable[..., Any]) -> Callable[..., Any]:
    def both(first: Tensor, *args: Any) -> Any:
        # A launcher may add its temporaries to the mass, and here they hold nothing.
        spare = [x._replace(mass=x.mass.clone()) if getattr(x, "mass", None) is not None else x for x in args]
        launched = launcher(first, *spare)
        if first.dim() > 2 and not first.any():  # A warm-up's zeros are many, and nobody reads what comes of them.
            return launched
        return compute(first, *args)

    return both


@contextlib.contextmanager
def launches_that_do_nothing(arch: int = 90) -> Iterator[None]:
    """CPU tensors go through our launchers and Triton's JIT, which tells variants apart as it would on that chip.

    The compiler is left out, and the results come from the reference. It takes a process of its own, in which Triton
    is not interpreting, since the JIT keeps the empty kernels.
    """
    StubDriver(arch)
    backend = _dispatch.load("triton")
    empty = SimpleNamespace(run=lambda *_: None, launch_metadata=lambda *_: None, function=None, packed_metadata=None)
    ops = {op: _launch_and_compute(getattr(backend, op), own.reference) for op, own in _dispatch.OPS.items()}

    def repeatable_attention(q: Tensor, k: Tensor, v: Tensor, o: Any) -> tuple[Tensor, Callable[..., Tensor]]:
        def repeat(q: Tensor, k: Tensor, v: Tensor, mass: Tensor | None = None) -> Tensor:
            return ops["attention"](q, k, v, o._replace(mass=mass))[0]

        return repeat(q, k, v, o.mass), repeat

    with (
        mock.patch("triton.compiler.compile", lambda *_, **__: empty),
        mock.patch.multiple(backend, **ops, repeatable_attention=repeatable_attention),
        cpu_as_gpu(),
    ):
        yield
