"""Sends CPU tensors down the route that CUDA tensors take, for Triton's interpreter or its JIT."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

from uqkernels.ops import _dispatch, flash
from uqkernels.ops._options import AttentionOptions
from uqkernels.ops.operators import attention


def _cpu_flash(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    if o.causal and q.shape[2] != k.shape[2]:  # The CPU's kernel aligns the diagonal top left.
        return attention.reference(q, k, v, o._replace(mass=None))
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=o.causal, scale=o.scale)


@contextlib.contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """PyTorch's flash attention for the CPU takes the place of that for the GPU."""
    from uqkernels.ops.triton import _launch

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(_dispatch._PREFERENCE, cpu=_dispatch._PREFERENCE["cuda"]))
        stack.enter_context(mock.patch.object(_launch, "DEVICE_TYPES", {"cuda", "cpu"}))
        stack.enter_context(mock.patch.multiple(flash, _capable=lambda device: True, _pytorch_flash=_cpu_flash))
        stack.enter_context(mock.patch.object(torch.backends.cuda, "can_use_flash_attention", lambda params: True))
        for cached in (_launch.obstacle, _dispatch.triton_runs):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield
