"""Keeps the model's thread the only one with a team of OpenMP threads.

Each thread that runs a PyTorch operator gets a team of its own, and keeps it. While a second team exists, even an idle
one, libgomp makes the model's team sleep between operators where it would otherwise spin, which slows decoding.
"""

import ctypes
import sys

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft, which keeps the settings


def end_own_team() -> None:
    """Ends the calling thread's OpenMP threads. Its next operator starts them again."""
    if sys.platform == "linux" and hasattr(process := ctypes.CDLL(None), "omp_pause_resource_all"):
        process.omp_pause_resource_all(_SOFT_PAUSE)
