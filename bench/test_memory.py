"""Peak resident memory as the prompt grows, each figure from a fresh process."""

import subprocess
import sys
from pathlib import Path

from bench import timing

IMAGES = {"plain": (1, 4, 7, 10), "scored": (1, 4, 7, 10), "eager": (1, 4)}


def peak(work, images):
    command = [sys.executable, "-m", "bench.memory", work, str(images)]
    return float(subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE).stdout)


def test_memory():
    peaks = {work: {images: peak(work, images) for images in counts} for work, counts in IMAGES.items()}
    assert peaks["plain"][10] > peaks["plain"][1]
    timing.save("memory", {"peak_mebibytes": peaks})
