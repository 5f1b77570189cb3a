"""Helpers for launching kernels. They run for every layer of every token, so they use plain integers for speed."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


class Chip(NamedTuple):
    capability: int  # 90 for an H100; 0 for another maker's GPU
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    def stages(self, stage_bytes: int, other_bytes: int, most: int) -> int:
        """How deep a pipeline of loads fits in shared memory."""
        return max(1, min(most, (self.shared_bytes - other_bytes) // stage_bytes))


@functools.cache
def chip(device: torch.device) -> Chip:
    if INTERPRETED:
        # An H100's tiles, on few multiprocessors: the interpreter's time goes with the number of programs.
        return Chip(90, 6, 227 * 1024)
    driver = triton.runtime.driver.active
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    capability = target.arch if target.backend == "cuda" else 0
    return Chip(capability, properties["multiprocessor_count"], properties["max_shared_mem"])


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **options: int) -> None:
    """Run `kernel(first, *args)` on the current stream of `first`'s device."""
    if INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[(programs,)](first, *args, **options)
    elif first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **options)
    else:
        kernel[(programs,)](first, *args, **options)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def with_row_stride(x: Tensor | None) -> tuple[Tensor | None, int]:
    """A small optional tensor, copied if its last axis is not dense, and the stride of its first axis."""
    if x is None:
        return None, 0
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x, x.stride(0)
