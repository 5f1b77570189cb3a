"""The self-test behind `uqkernels doctor`: it compares a backend with the reference on small inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from uqkernels import ops
from uqkernels.ops import _dispatch
from uqkernels.ops._options import AttentionOptions
from uqkernels.ops._reference import Examples
from uqkernels.ops.operators import attention

# A backend may differ from the reference by a few roundings of its output.
_ROUNDINGS = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def _examples(backend: str, device: str, dtype: torch.dtype) -> Examples:
    generator = torch.Generator().manual_seed(0)
    for name in (op for op in ops.__all__ if op in _dispatch.OPS and _dispatch.has_kernel(op, backend)):
        yield from _dispatch.OPS[name].examples(
            lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
        )


def _difference(actual: Any, expected: Any) -> float:
    """The largest error, relative above 1 and absolute below. NaN if either side has one."""
    pairs = [(a.double().cpu(), b.double().cpu()) for a, b in zip(actual, expected, strict=True)]
    return torch.stack([((a - b).abs() / b.abs().clamp(min=1)).where(a != b, 0).max() for a, b in pairs]).max().item()


def _result(name: str, dtype: torch.dtype, compute: Callable[[], float]) -> dict[str, Any]:
    result: dict[str, Any] = {"op": name, "dtype": str(dtype).removeprefix("torch.")}
    try:
        error = compute()
    except Exception as failure:  # a kernel that will not compile or launch is a finding, not the end of the check
        return {**result, "ok": False, "failure": f"{type(failure).__name__}: {failure}".splitlines()[0]}
    return {**result, "ok": error <= _ROUNDINGS[dtype], "error": error}


def check_backend(
    backend: str, device: str, dtypes: tuple[torch.dtype, ...] = tuple(_ROUNDINGS)
) -> list[dict[str, Any]]:
    def compare(case: Callable[[str], Any]) -> float:
        return _difference(case(backend), case("reference"))

    return [
        _result(name, dtype, functools.partial(compare, case))
        for dtype in dtypes
        for name, case in _examples(backend, device, dtype)
    ]


def check_flash(device: str = "cuda") -> list[dict[str, Any]]:
    """Check the calls that `backend=None` hands to flash attention: a prefill, and rows after a prefix."""
    flash: Any = _dispatch.load("flash")

    def compare(rows: int, dtype: torch.dtype) -> float:
        generator = torch.Generator().manual_seed(0)
        shapes = ((2, 6, rows, 64), (2, 2, 400, 64), (2, 2, 400, 64))
        q, k, v = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
        ours, theirs = (AttentionOptions(0.125, mass=torch.zeros(2, 400, device=device)) for _ in range(2))
        if (reason := flash.unsupported("attention", q, k, v, ours)) is not None:
            raise RuntimeError(reason)
        actual, expected = flash.attention(q, k, v, ours), attention.reference(q, k, v, theirs)
        return _difference((*actual, ours.mass), (*expected, theirs.mass))

    return [
        _result(f"attention ({rows} rows)", dtype, functools.partial(compare, rows, dtype))
        for dtype in (torch.bfloat16, torch.float16)
        for rows in (400, 300)
    ]
