"""Time, peak memory, and the machine that they were measured on."""

import functools
import itertools
import platform
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

_has_accelerator = functools.cache(torch.accelerator.is_available)


def now() -> float:
    """The clock, once the device has finished its work."""
    if _has_accelerator():
        torch.accelerator.synchronize()
    return time.perf_counter()


def machine() -> dict[str, Any]:
    return {
        "architecture": platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "transformers")},
    }


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most tensor memory that `work` holds at once, beyond what was there before. None where it cannot be told."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        work()
        return None
    # Resident memory would not do: the allocator keeps what an earlier method freed.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes), default=0)
