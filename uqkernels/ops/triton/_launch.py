"""Helpers for launching kernels. They run for every layer of every token, so they use plain integers for speed."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
DEVICE_TYPES = {"cuda", "cpu"} if INTERPRETED else {"cuda"}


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


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no kernel can run on `device`, or None."""
    if device.type not in DEVICE_TYPES:
        return f"the tensors are on {device}; it needs a GPU, or CPU tensors with TRITON_INTERPRET=1"
    # Triton builds its launchers in C, and may need a new one for any kernel.
    compilers = (os.environ.get("CC"), shutil.which("gcc"), shutil.which("clang"), triton.knobs.build.impl)
    if not INTERPRETED and os.name != "nt" and not any(compilers):
        return "Triton needs a C compiler: install gcc, or set CC"
    try:
        capability = chip(device).capability
    except Exception as error:  # Its driver is compiled at first use, which fails in many ways.
        return f"Triton's driver does not start; it needs a C compiler and Python.h ({type(error).__name__}: {error})"
    return None if capability >= 80 else "Triton's kernels need an NVIDIA GPU of compute capability 8.0 or later"


class Launch(NamedTuple):
    """A launch that has been made. `compiled` is what Triton's JIT chose for these arguments."""

    kernel: Any
    compiled: Any
    programs: int
    args: tuple[Any, ...]

    def repeater(self, *names: str) -> Callable[..., None]:
        """A function that launches again, with other tensors for the parameters `names`, and skips the JIT.

        The JIT's look-up costs several times as much as the launch. The caller takes over its checks: each tensor
        must have the dtype, shape, strides and 16-byte alignment of the first, and its device must be the current one.
        The other tensors are kept alive, so temporaries serve again as long as the stream stays the same.
        """
        places = [self.kernel.arg_names.index(name) for name in names]
        # An address costs the launcher less than a tensor, which it would look up in the driver.
        args = [x.data_ptr() if isinstance(x, Tensor) and not INTERPRETED else x for x in self.args]
        if INTERPRETED:

            def interpret(*tensors: Tensor) -> None:
                for place, x in zip(places, tensors, strict=True):
                    args[place] = x
                launch(self.kernel, self.programs, *args)

            return interpret

        driver, compiled = triton.runtime.driver.active, self.compiled
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        stream, device = driver.get_current_stream, driver.get_current_device()

        def repeat(*tensors: Tensor) -> None:
            for place, x in zip(places, tensors):  # noqa: B905  (a keyword makes `zip` slower)
                args[place] = x.data_ptr()
            run(self.programs, 1, 1, stream(device), function, metadata, None, None, None, *args)

        return repeat


def launch(kernel: Any, programs: int, *args: Any, **options: int) -> Launch:
    """Run `kernel(*args)` on the current stream of the device of the first argument, which is a tensor."""
    if INTERPRETED:
        with np.errstate(all="ignore"):
            compiled = kernel[(programs,)](*args, **options)
    elif args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
        with torch.cuda.device(args[0].device):
            compiled = kernel[(programs,)](*args, **options)
    else:
        compiled = kernel[(programs,)](*args, **options)
    return Launch(kernel, compiled, programs, args)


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
