"""The op before a fused layer's attention, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.harness import _poisoned_allocations, assert_accurate, every_dtype, rand, randn
from uqkernels.ops import _dispatch
from uqkernels.ops._options import HeadsOptions
from uqkernels.ops.operators import project_heads as heads


def formula(dtype, x, o, size):
    def widened(value):
        return None if value is None else value.to(dtype)

    rows, results = F.rms_norm(widened(x), x.shape[1:], widened(o.norm_weight), o.eps), []
    for weight, bias, norm in zip(o[2:5], o[5:8], (o.q_norm, o.k_norm, None), strict=True):
        y = F.linear(rows, widened(weight), widened(bias)).view(len(x), -1, size)
        y = y if norm is None else F.rms_norm(y, (size,), widened(norm), o.head_eps)
        turned = torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1)
        results.append(y if len(results) == 2 else y * widened(o.cos)[:, None] + turned * widened(o.sin)[:, None])
    return results


@pytest.mark.smoke
@pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)
@every_dtype
@pytest.mark.parametrize("slots", [[5], [-1], [7, -1, 0]], ids=str)
@pytest.mark.parametrize(
    ("count", "size", "width", "biased", "normed"), [(4, 16, 1100, True, False), (18, 6, 40, False, True)]
)
def test_heads_are_rotated_and_written_to_their_slots(backend, dtype, slots, count, size, width, biased, normed):
    sizes, rows = (count * size, 2 * size, 2 * size), len(slots)
    weights = [randn(n, width, dtype=dtype, seed=seed) * width**-0.5 for seed, n in enumerate(sizes)]
    biases = [randn(n, dtype=dtype, seed=seed) if biased else None for seed, n in enumerate(sizes)]
    norms = [(rand(size, seed=seed) + 0.5).to(dtype) if normed else None for seed in (1, 2)]
    caches = torch.full((2, 2, 9, 1, size), 7, dtype=dtype).permute(0, 2, 3, 1, 4)
    x, rotation = randn(rows, width, dtype=dtype, seed=4), randn(2, rows, size, dtype=dtype, seed=5)
    given = ((rand(width) + 0.5).to(dtype), 0.1, *weights, *biases, *norms, 0.2, *rotation, *caches)
    options = HeadsOptions(*given, torch.tensor(slots, dtype=torch.int32))
    placed = HeadsOptions(*map(backend.place, options))
    run = heads.reference if backend.name == "reference" else _dispatch.load("triton").project_heads
    with _poisoned_allocations():
        found = [y.cpu() for y in run(backend.place(x), placed)]
    for ours, exact, plain in zip(
        found, *(formula(to, x, options, size) for to in (torch.float64, dtype)), strict=True
    ):
        assert_accurate(ours, exact, plain)
    for cache, written in zip((placed.k_cache, placed.v_cache), found[1:], strict=True):
        expected = torch.full_like(caches[0], 7)
        for slot, own in zip(slots, written, strict=True):
            if slot >= 0:
                expected[slot, 0] = own
        assert cache.cpu().equal(expected)
