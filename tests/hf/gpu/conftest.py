import pytest
import torch

from tests.support.pretend import PretendGPUs
from tests.support.stand_ins import cpu_as_gpu


@pytest.fixture(autouse=True)
def _with_no_gpu():
    """These tests stand in for a GPU. With a real one, `make gpu-check` covers the same paths."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which the tests use only where there is no GPU")


@pytest.fixture
def gpus():
    with PretendGPUs(2) as pretend:
        yield pretend


@pytest.fixture
def gpu_route():
    """CPU tensors go where CUDA ones would: to flash attention, or to Triton's kernels in the interpreter."""
    with cpu_as_gpu():
        yield


def on_gpu(inputs):
    return {name: x.cuda() for name, x in inputs.items()}
