"""Triton's real NVIDIA driver, JIT and C launcher, over a libcuda that has no device behind it.

    driver = MockDriver()
    ops.attention(q, k, v)  # CPU tensors take the route of CUDA ones: the kernels compile, and are "launched"

Nothing runs, so a Triton kernel's outputs keep whatever their memory held. What can be measured is the host's side:
how long a launch takes, what it hands to the driver, and which kernels are compiled. Triton keeps its driver and its
kernels for the life of the process, so this needs a process of its own, in which Triton is not interpreting.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from bench.gpu.stub_driver import CHIPS

_ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))


class Launched(NamedTuple):
    """What the driver was given for one launch."""

    kernel: str
    binary: str  # a hash, which tells the variants of a kernel apart
    blocks: int
    parameters: list[int]  # each one's bits


class MockDriver:
    """One chip of compute capability `arch`, which is one of `CHIPS`."""

    def __init__(self, arch: int = 90) -> None:
        if triton.knobs.runtime.interpret:
            raise RuntimeError("the mock driver needs a process that starts without TRITON_INTERPRET=1")
        if torch.cuda.is_available():  # Asking also settles PyTorch's answer before the mock is loaded.
            raise RuntimeError("the mock driver cannot share a process with a real one: set CUDA_VISIBLE_DEVICES=")
        self._folder = tempfile.TemporaryDirectory()
        path, source = Path(self._folder.name, "libcuda.so.1"), Path(__file__).with_name("mock_libcuda.c")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source], check=True)
        path.with_suffix("").symlink_to(path)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        for name, value in zip(("mock_multiprocessors", "mock_shared_bytes"), CHIPS[arch], strict=True):
            ctypes.c_int.in_dll(self._library, name).value = value

        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: divmod(arch, 10)
        triton.runtime.driver.set_active(driver)
        self._loaded: dict[int, tuple[str, str, Path]] = {}
        triton.knobs.runtime.kernel_load_end_hook.add(self._on_load)

    def _on_load(self, module: int, function: int, name: str, files: dict[str, str], binary: str) -> None:
        self._loaded[function] = (name, binary, Path(files[f"{name}.ptx"]))

    @property
    def launches(self) -> int:
        return ctypes.c_long.in_dll(self._library, "mock_launches").value

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Launched]]:
        """Lists the launches inside the block. It slows them down."""
        launches = []

        def record(function: int, blocks: int, parameters: Any) -> None:
            name, binary, ptx = self._loaded[function]
            sizes = [int(bits) // 8 for bits in re.findall(rf"\.param \.[a-z](\d+) .*{name}_param_", ptx.read_text())]
            values = [int.from_bytes(ctypes.string_at(parameters[i], size), "little") for i, size in enumerate(sizes)]
            launches.append(Launched(name.lstrip("_"), binary, blocks, values))

        callback, slot = _ON_LAUNCH(record), ctypes.c_void_p.in_dll(self._library, "mock_on_launch")
        slot.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            slot.value = None
