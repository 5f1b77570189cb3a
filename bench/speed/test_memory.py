"""Peak memory as the prompt grows, each figure from a fresh process."""

import json
import os
import subprocess
import sys

from bench import timing

IMAGES = {"plain": (1, 10), "scored": (1, 10), "fused": (1, 10), "eager": (1,)}


def peak(work, images):
    command = [sys.executable, "-m", "bench.speed.memory", work, str(images)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def test_memory():
    peaks = {work: {images: peak(work, images) for images in counts} for work, counts in IMAGES.items()}
    assert peaks["plain"][10]["in_use"] > peaks["plain"][1]["in_use"] > 0
    timing.save("memory", {"peak_mebibytes": peaks})
