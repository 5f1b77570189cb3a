"""The hardware's two limits, measured with the loops in `limits.c`: float32 arithmetic, and reading memory."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from bench.timing import now

_COLD_BYTES = 384 << 20  # several times any last-level cache


@functools.cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/limits.so"], check=True)
        loops = ctypes.CDLL(f"{folder}/limits.so")
    loops.multiply.restype = loops.read_all.restype = ctypes.c_double
    return loops


def _best_rate(work: Callable[[], float]) -> float:
    def rate() -> float:
        start = now()
        return work() / (now() - start)

    return max(rate() for _ in range(15))


def measure() -> dict[str, float]:
    """Operations and bytes a second on PyTorch's threads. Each is the best of 15 tries, since it stands for a limit."""
    loops, threads, data = _loops(), torch.get_num_threads(), torch.ones(_COLD_BYTES // 4)
    place = (ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(data.nbytes))
    return {
        "flops": _best_rate(lambda: loops.multiply(ctypes.c_long(10_000_000), threads)),
        "bytes": _best_rate(lambda: loops.read_all(*place, threads)),
    }
