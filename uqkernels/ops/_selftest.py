"""The self-test behind `uqkernels doctor`: it compares a backend with the reference on small inputs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.ops import _dispatch, reference
from uqkernels.ops._options import AttentionOptions

# A backend may differ from the reference by a few roundings of its output.
_ROUNDINGS = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def _cases(backend: str, device: str, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[str], Any]]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    k, v, visible = random(2, 2, 150, 64), random(2, 2, 150, 64), random(2, 150) > 0

    def attention(q: Tensor, backend: str) -> tuple[Tensor, ...]:
        mass = torch.zeros(2, 150, device=device)
        return *ops.attention(q, k, v, key_mask=visible, mass=mass, return_lse=True, backend=backend), mass

    def attention_mass(q: Tensor, backend: str) -> tuple[Tensor, ...]:
        mass, (_, lse) = (
            torch.zeros(2, 150, device=device),
            ops.attention(q, k, v, return_lse=True, backend="reference"),
        )
        ops.attention_mass(q, k, lse, mass, backend=backend)
        return (mass,)

    def packed_attention(own: tuple[Tensor, ...], backend: str) -> tuple[Tensor, ...]:
        """Three segments of 1, 40 and 5 rows, of which the last two share a cached sequence."""
        indices = ([0, 1, 41, 46], [0, 1, 1], [150, 90, 120])
        starts, sequence, prefix = (torch.tensor(x, dtype=torch.int32, device=device) for x in indices)
        mass = torch.zeros(3, 150, device=device)
        out, lse = ops.packed_attention(
            own[0], own[1], own[2], k, v, row_starts=starts, sequence=sequence, prefix_len=prefix,
            key_mask=visible[sequence], mass=mass, return_lse=True, backend=backend,
        )  # fmt: skip
        return out, lse, mass

    logits, targets = random(3, 32001) * 4, torch.tensor([0, 7, 32000], device=device)
    hidden, weight, scores = random(3, 64), random(1001, 64) / 2, random(2, 150)
    confidence, spans = random(2, 5, 12), (torch.arange(12, device=device) // 3 - 1).expand(2, 5, 12)
    yield "attention (decode)", functools.partial(attention, random(2, 6, 1, 64))
    yield "attention (many rows)", functools.partial(attention, random(2, 6, 70, 64))
    yield "attention_mass", functools.partial(attention_mass, random(2, 6, 9, 64))
    yield "packed_attention", functools.partial(packed_attention, random(46, 10, 64).split([6, 2, 2], dim=1))
    yield "topk_mask", lambda backend: (ops.topk_mask(scores, visible, 0.6, backend=backend),)
    yield "token_stats", lambda backend: ops.token_stats(logits, targets, backend=backend)
    yield "linear_token_stats", lambda backend: ops.linear_token_stats(hidden, weight, targets % 1001, backend=backend)
    yield "beam_rerank", lambda backend: ops.beam_rerank(confidence, spans, -0.5, "mean", backend=backend)
    gated: dict[str, Any] = dict(gate=weight.flip(0), activation="silu", norm="rms", norm_weight=random(64) / 8)
    yield "linear (one row)", lambda backend: (ops.linear(k[0, 0, 0], weight, **gated, backend=backend),)
    yield "linear (many rows)", lambda backend: (ops.linear(k[0, 0], weight, **gated, backend=backend),)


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
        for name, case in _cases(backend, device, dtype)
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
        actual, expected = flash.attention(q, k, v, ours), reference.attention(q, k, v, theirs)
        return _difference((*actual, ours.mass), (*expected, theirs.mass))

    return [
        _result(f"attention ({rows} rows)", dtype, functools.partial(compare, rows, dtype))
        for dtype in (torch.bfloat16, torch.float16)
        for rows in (400, 300)
    ]
