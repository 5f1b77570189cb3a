"""The `backend` fixture. Select one with `-k reference`, `-k cpu` or `-k triton`."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from tests.ops import emulation
from tests.ops.harness import Backend
from uqkernels.ops import _extension


@pytest.fixture(scope="package", autouse=True)
def _other_build():
    name = os.environ.get("UQKERNELS_TEST_BUILD")
    with contextlib.ExitStack() as stack:
        if name:
            kernels = stack.enter_context(contextlib.closing(emulation.Kernels(name)))
            stack.enter_context(mock.patch.object(_extension, "kernels", kernels))
        yield


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def backend(request):
    name = request.param
    if name == "cpu" and _extension.instruction_set() is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("the C++ extension is not built")
    if name == "triton":
        pytest.importorskip("triton")
    return Backend(name, "cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
