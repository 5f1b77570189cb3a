"""What only the C++ backend has: threads, 16-bit conversions of its own, and a build that may be missing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops import test_linear_token_stats, test_token_stats
from tests.ops.attention_cases import both_ops, inputs, int32, random_mask
from tests.ops.harness import assert_same_bits, rand, randn
from tests.ops.packed_cases import check_packed, packed_inputs
from uqkernels import ops
from uqkernels.errors import UnsupportedError
from uqkernels.ops import _extension

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@pytest.fixture(params=[1, 2, 7], ids="{}threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@both_ops
@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("mass", ["summed", "per head"])
def test_attention_shared_between_threads(backend, threads, check, rows, mass):
    options = {"key_mask": random_mask(3, 1500, 0.2), "kv_len": int32([1500, 3, 1400]), "sinks": rand(4)}
    check(backend, *inputs(3, 1, 4, rows, 1500, 192), mass=mass, **options)


@pytest.mark.parametrize("mass", ["summed", "per head"])
def test_packed_attention_shared_between_threads(backend, threads, mass):
    tensors, index = packed_inputs([(1, 0, 700), (60, 1, 650), (2, 1, 3), (13, 1, 650)], 1, 4, 700)
    options = {
        "mass_rows": int32([[0, 1], [1, 61], [30, 31], [62, 63], [70, 76]]),
        "key_mask": random_mask(4, 700, 0.2),
    }
    first = check_packed(backend, tensors, **index, **options, mass=mass)
    assert_same_bits(check_packed(backend, tensors, **index, **options, mass=mass), first)


def test_vocabulary_shared_between_threads(backend, threads):
    logits = 3 * randn(3, 400_001)
    logits[0, :300_000] = -torch.inf
    test_token_stats.check(backend, logits)
    for rows in (3, 40):
        test_linear_token_stats.check(backend, *test_linear_token_stats.inputs(rows, 300, 5001))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_pytorch_does(backend, dtype):
    """With equal scores the output is the mean of two values: here each number, and itself or its neighbour."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 1, 1, 256)
    # The kernels flush float32's subnormals, and add before they divide.
    values = values.where(~((values.abs() < 1e-30) | (values.abs() > 1e38)) | values.isinf(), 0)
    for other in (values, values.roll(1, -1)):
        v = torch.cat([values, other], dim=2)
        out = backend("attention", torch.zeros_like(values), torch.zeros_like(v), v)
        assert_same_bits([out], [v.float().mean(2, keepdim=True).to(dtype)])


def test_the_callers_subnormals_survive(backend, threads):
    backend("token_stats", randn(8, 40_000))
    assert (torch.full((200_000,), 1e-38) * 0.01).all()


def test_calls_from_several_threads(backend):
    if not hasattr(_extension.kernels, "__file__"):
        pytest.skip("an emulated build serves one call at a time")
    q, k, v = inputs(rows=20, keys=500)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: ops.attention(q * (i % 2), k, v, backend="cpu"), range(16)))
    assert_same_bits(results, [ops.attention(q * i, k, v, backend="cpu") for i in (0, 1)] * 8)


def test_tensors_elsewhere_are_refused(backend):
    with pytest.raises(UnsupportedError, match="meta"):
        ops.token_stats(torch.zeros(2, 9, device="meta"), backend="cpu")


WITHOUT_THE_EXTENSION = """
import sys, warnings
sys.modules["uqkernels.ops._C"] = None
warnings.filterwarnings("always", "uqkernels")
import pytest, torch
from uqkernels import UnsupportedError, ops
for _ in range(2):
    assert ops.token_stats(torch.zeros(4)).entropy.exp().round() == 4
    assert ops.topk_mask(torch.ones(1, 2), torch.ones(1, 2).bool(), 0.5).tolist() == [[True, False]]
assert ops._extension.instruction_set() is None
with pytest.raises(UnsupportedError, match="extension"):
    ops.token_stats(torch.zeros(4), backend="cpu")
"""


def test_without_the_extension_the_reference_runs_after_one_warning(backend):
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTENSION], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("slower PyTorch reference") == 1
