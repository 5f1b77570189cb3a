"""Copies between the host and a device that make the host wait as little as possible.

`torch.tensor(values, device="cuda")` and `x.tolist()` each block until the GPU has finished all its queued work. The
GPU then stands idle until the host launches more.
"""

import itertools
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, an array or a tensor on `device`, with no wait. Only a copy from pinned memory is sure to need none."""
    x = values if isinstance(values, Tensor) else torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda" or not x.is_cpu:
        return x.to(device, dtype)
    return x.to(dtype=dtype).contiguous().pin_memory().to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """The tensors on the CPU, after a single wait. They may have any dtypes, and be on any devices."""
    # The widest types go first, so that each one's bytes start at a multiple of its size.
    away = sorted((i for i, x in enumerate(tensors) if not x.is_cpu), key=lambda i: -tensors[i].element_size())
    if not away:
        return list(tensors)
    device = tensors[away[0]].device
    parts = [_bytes(tensors[i]).to(device) for i in away]
    copied, found = torch.cat(parts).cpu(), list(tensors)
    for i, stop in zip(away, itertools.accumulate(map(len, parts)), strict=True):
        found[i] = copied[stop - tensors[i].nbytes : stop].view(tensors[i].dtype).view(tensors[i].shape)
    return found


def _bytes(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    # `contiguous` would leave a single element with whatever stride it has, which `view` refuses.
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


class Fetch:
    """Copies tensors to the host while the device goes on. `wait` waits for the copies, and for no later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies, self._event = list(tensors), None
        if tensors[0].device.type == "cuda":
            self._copies = [torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True) for x in tensors]
            for copy, x in zip(self._copies, tensors, strict=True):
                copy.copy_(x, non_blocking=True)
            with torch.cuda.device(tensors[0].device):
                self._event = torch.cuda.Event()
                self._event.record()

    def wait(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return to_host(*self._copies)
