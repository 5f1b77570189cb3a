"""With no GPU, the Triton kernels run in Triton's interpreter, under the checks in `interpreter.py`."""

import os
import sys

import pytest
import torch


class _ShimOnFirstUse:
    """An import hook that finds nothing: tests that never load the Triton backend never import Triton."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "uqkernels.ops.triton":
            from tests.support import interpreter

            interpreter.install()


# Triton reads the variable as it is imported, which PyTorch may do at any time. Subprocesses inherit it and
# get the bare interpreter, in which the kernels are right too. It has no effect on `torch.compile` for a CPU.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1":
    sys.meta_path.insert(0, _ShimOnFirstUse)


@pytest.fixture(params=["plain", "fused", "observed"])
def fused_or_not(request, monkeypatch):
    """Runs a test on the loop with plain layers, on the loop with fused ones, and through `generate()`."""
    import uqkernels as uq
    from tests.support import tiny

    def build_fused(family="llava", attention="uqkernels", *args, build=tiny.build, **kwargs):
        model = build(family, attention, *args, **kwargs)
        return uq.fuse(model) if attention == "uqkernels" else model

    if request.param == "fused":
        monkeypatch.setattr(tiny, "build", build_fused)
    if request.param == "observed":
        request.getfixturevalue("through_generate")


@pytest.fixture
def through_generate(monkeypatch):
    """`uq.generate` stays on transformers' `generate()`, as `uq.observe` always does."""
    monkeypatch.setattr("uqkernels.hf.loop.handover.loop_knows", lambda anatomy: False)
    monkeypatch.setattr("uqkernels.hf.observe.tracing.loop_knows", lambda anatomy: False)
