"""The `backend` fixture. Select one with `-k reference`, `-k cpu` or `-k triton`."""

import importlib.util
import os

import pytest
import torch

from tests.ops.harness import Backend


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def backend(request):
    name = request.param
    if name == "cpu" and importlib.util.find_spec("uqkernels.ops._C") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("the C++ extension is not built")
    if name == "triton":
        pytest.importorskip("triton")
    return Backend(name, "cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
