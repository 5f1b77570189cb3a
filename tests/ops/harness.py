"""Running an op on a backend, and the one rule by which its result is judged."""

import contextlib
from dataclasses import dataclass

import hypothesis
import pytest
import torch

from uqkernels import ops
from uqkernels.ops import _dispatch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def scattered(x):
    """`x` as a misaligned view with no unit stride, in a buffer that is otherwise poisoned."""
    poison = torch.nan if x.is_floating_point() else True if x.dtype == torch.bool else 2**30
    view = x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 3), poison)[..., 1:-2:2]
    return view.copy_(x)


@contextlib.contextmanager
def _poisoned_allocations():
    """In deterministic mode `torch.empty` is filled with NaN, so an output left unwritten shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    def place(self, x):
        """`x` on this backend's device, with its strides, its offset and the memory around it."""
        if not isinstance(x, torch.Tensor) or self.device == "cpu":
            return x
        whole = x.new_empty(0).set_(x.untyped_storage())
        return whole.to(self.device).as_strided(x.shape, x.stride(), x.storage_offset())

    def __call__(self, op, *args, **kwargs):
        """Run `ops.<op>` on host tensors as if the backend lived on the host, writes included."""
        if self.name and not _dispatch.has_kernel(op, self.name):
            pytest.skip(f"{op} has no {self.name} kernel")
        placed = [self.place(x) for x in args]
        named = {name: self.place(x) for name, x in kwargs.items()}
        with _poisoned_allocations():
            result = getattr(ops, op)(*placed, **named, backend=self.name)
        if self.device == "cpu":
            return result
        if op == "attention_mass":
            args[3].copy_(placed[3])
        elif kwargs.get("mass") is not None:
            kwargs["mass"].copy_(named["mass"])
        if not isinstance(result, tuple):
            return result if result is None else result.cpu()
        fields = [x if x is None else x.cpu() for x in result]
        return result._make(fields) if hasattr(result, "_make") else tuple(fields)


def assert_accurate(got, exact, plain, what="result"):
    """FlashAttention's rule: at most twice the error of `plain` PyTorch, both against float64 `exact`.

    `plain` may happen to be exact, so one rounding of the result (32 in float32, where sums are
    rounded too) is always allowed. Infinities and NaN must be in the same places.
    """
    assert got.shape == exact.shape, what
    assert got.dtype == plain.dtype, what
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite].double(), exact[~finite], equal_nan=True, msg=f"{what}: inf or NaN")
    if not finite.any():
        return
    rounding = max(torch.finfo(got.dtype).eps / 2, 32 * torch.finfo(torch.float32).eps)
    plain_error = (plain.double() - exact)[finite].abs().nan_to_num(0, 0).max()
    allowed = 2 * plain_error + rounding * exact[finite].abs().max().clamp(min=1)
    error = (got.double() - exact)[finite].abs().max()
    assert error <= allowed, f"{what}: off by {error:.3g}, where {allowed:.3g} is allowed"


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
