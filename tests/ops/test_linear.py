"""`ops.linear`, and the packed weights that `uq.fuse` gives to its C++ kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.harness import DTYPES, assert_accurate, assert_same_bits, every_dtype, rand, randn, scattered, seeded
from uqkernels.ops import cpu_layers

only_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "quick_gelu": lambda x: x / (1 + (-1.702 * x).exp()),
}


def formula(dtype, x, weight, activation=None, norm=None, eps=1e-6, **tensors):
    x, weight, t = x.to(dtype), weight.to(dtype), {name: value.to(dtype) for name, value in tensors.items()}
    if norm is not None:
        x = (F.rms_norm if norm == "rms" else F.layer_norm)(x, x.shape[-1:], t["norm_weight"], eps=eps)
        x = x + t.get("norm_bias", 0)
    y, activate = x @ weight.T + t.get("bias", 0), ACTIVATIONS[activation]
    y = activate(x @ t["gate"].T + t.get("gate_bias", 0)) * y if "gate" in t else activate(y)
    return y + t.get("residual", 0)


def check(backend, x, weight, **options):
    out = backend("linear", x, weight, **options)
    # Between its kernels, Triton's form for several rows rounds as plain PyTorch does.
    plain = formula(x.dtype if backend.name == "triton" else torch.float32, x, weight, **options).to(x.dtype)
    assert_accurate(out, formula(torch.float64, x, weight, **options), plain)
    return out


def matrix(outputs, width, dtype=torch.float32, seed=1):
    return (2 * width**-0.5 * randn(outputs, width, seed=seed)).to(dtype)


def everything(rows, width, outputs, dtype, weight_dtype):
    vectors = {"bias": (outputs,), "gate_bias": (outputs,), "norm_weight": (width,), "norm_bias": (width,)}
    shapes = {**vectors, "residual": (rows, outputs)}
    tensors = {name: randn(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items(), 3)}
    return {**tensors, "gate": matrix(outputs, width, weight_dtype, seed=2)}


@seeded(60)
@given(
    rows=st.sampled_from([1, 1, 1, 2, 3, 5, 8, 9, 13, 16, 31, 130]),
    width=st.sampled_from([2, 13, 64, 100, 576, 1100]),
    outputs=st.integers(1, 200),
    dtypes=st.sampled_from([*((dtype, dtype) for dtype in DTYPES), *((torch.float32, dtype) for dtype in DTYPES)]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    norm=st.sampled_from([None, "rms", "layer"]),
    left_out=st.sets(st.sampled_from(["bias", "gate", "gate_bias", "norm_bias", "residual"])),
)
def test_any_shape_and_options(backend, rows, width, outputs, dtypes, activation, norm, left_out):
    left_out |= {"gate_bias"} if "gate" in left_out else set()
    left_out |= set() if norm else {"norm_weight", "norm_bias"}
    options = {name: x for name, x in everything(rows, width, outputs, *dtypes).items() if name not in left_out}
    x, weight = randn(rows, width, dtype=dtypes[0]), matrix(outputs, width, dtypes[1])
    check(backend, x, weight, activation=activation, norm=norm, eps=0.1, **options)


@every_dtype
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_any_strides(backend, dtype, rows):
    options = {name: scattered(x) for name, x in everything(rows, 70, 45, dtype, dtype).items()}
    check(backend, scattered(randn(rows, 70, dtype=dtype)), scattered(matrix(45, 70, dtype)), norm="layer", **options)
    check(backend, randn(1, 70, dtype=dtype).expand(rows, 70), matrix(70, 45, dtype).T)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e10, -200, -88, 88, 200, 1e10, math.nan])])[:, None]
    exact = ACTIVATIONS[activation](x.double()).T
    for rows in (1, 2):
        out = backend("linear", x.new_ones(rows, 1), x, activation=activation)
        torch.testing.assert_close(out.double(), exact.expand(rows, -1), rtol=1e-6, atol=1e-6, equal_nan=True)


def test_leading_dimensions_and_no_rows(backend):
    weight = matrix(5, 8)
    assert check(backend, randn(2, 3, 8), weight, residual=randn(2, 3, 5)).shape == (2, 3, 5)
    assert check(backend, randn(8), weight).shape == (5,)
    assert backend("linear", randn(2, 0, 8), weight).shape == (2, 0, 5)


@pytest.mark.parametrize("rows", [4, 20])
def test_a_row_of_nan_spoils_no_other(backend, rows):
    x = randn(rows, 50)
    x[1, -1] = math.nan
    assert check(backend, x, matrix(40, 50)).isnan().any(1).nonzero().tolist() == [[1]]


@only_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("rows", "width"), [(1, 2100), (2, 67), (3, 64), (5, 576), (8, 9), (23, 2100), (400, 40)])
def test_three_weights_side_by_side_packed_or_not(backend, monkeypatch, dtype, threads, rows, width):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, outputs = randn(rows, width), [100, 32, 7]
    weights = [matrix(n, width, dtype or torch.float32, seed=n).float() for n in outputs]
    biases, norm = [randn(100), None, randn(7)], cpu_layers.Norm(rand(width), eps=1e-6)
    product = cpu_layers.BoundLinear(
        [w if dtype is None else cpu_layers.packed(w, dtype) for w in weights], biases, outputs, norm
    )
    options = {"bias": torch.cat([biases[0], torch.zeros(32), biases[2]]), "norm": "rms", "norm_weight": norm.weight}
    out = product(x)
    assert_accurate(out, *(formula(to, x, torch.cat(weights), **options) for to in (torch.float64, torch.float32)))
    assert_same_bits([product(x)], [out])


@only_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_weight_is_packed_only_if_every_value_is_exact(backend, dtype):
    every = torch.arange(1 << 16).to(torch.int16).view(dtype).float()
    weight = every.where(~every.isnan(), 0.0).repeat(2)[: 37 * 1801].view(1801, 37).T
    rows = cpu_layers.packed(weight, dtype).mT.flatten(0, 1)
    assert rows[:37].float().equal(weight) and len(rows) == 64 and not rows[37:].any()
    for place in ((0, 0), (36, 1800)):
        for value in (1 + 2**-23, 1e-45, torch.finfo(torch.float32).max, math.nan):
            changed = weight.clone()
            changed[place] = value
            assert cpu_layers.packed(changed, dtype) is None


@only_cpu
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("size", [6, 64])
def test_heads_are_rotated_into_the_end_of_the_cache(backend, normed, size):
    projected, (cos, sin), scales = randn(2 * 3, 7 * size), randn(2, 2, 3, size, seed=1), rand(2, size)
    heads = projected.double().view(2, 3, 7, size).transpose(1, 2).split([3, 2, 2], dim=1)
    q, (k, v) = torch.full((2, 3, 3, size), math.nan), torch.zeros(2, 2, 2, 9, size)[..., :8, :]
    norms = [cpu_layers.Norm(scale if normed else None, eps=0.1) for scale in scales]
    cpu_layers.split_heads(projected, cos, sin, *norms, q, k, v)
    for got, x, scale in zip((q, k[:, :, 5:]), heads, scales.double(), strict=False):
        x = F.rms_norm(x, (size,), scale, 0.1) if normed else x
        turned = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1)
        torch.testing.assert_close(got, (x * cos[:, None] + turned * sin[:, None]).float())
    assert v[:, :, 5:].equal(heads[2].float()) and not k[:, :, :5].any() and not v[:, :, :5].any()


@only_cpu
def test_what_the_kernel_would_misread_is_left_to_pytorch(backend):
    weight = torch.zeros(4, 8)
    assert cpu_layers.can_bind(weight, torch.zeros(4))
    for wrong in ((weight[0],), (weight, torch.zeros(1)), (weight.half(),), (weight[:0],), (weight.T,)):
        assert not cpu_layers.can_bind(*wrong)
