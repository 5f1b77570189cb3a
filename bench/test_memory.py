"""Peak resident memory as the prompt grows, each figure from a fresh process."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import uqkernels as uq
from bench import timing
from uqkernels.evaluation.speed.timing import peak_bytes
from uqkernels.hf.models import random_llava

IMAGES = {"plain": (1, 7, 10), "scored": (1, 7, 10), "eager": (1,)}


def peak(work, images, shape="quarter", **variables):
    command = [sys.executable, "-m", "bench.memory", work, str(images), shape]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))


def test_memory():
    peaks = {work: {images: peak(work, images)["resident"] for images in counts} for work, counts in IMAGES.items()}
    assert peaks["plain"][10] > peaks["plain"][1]
    timing.save("memory", {"peak_mebibytes": peaks})


def test_allocator():
    """glibc keeps freed blocks of up to 32 MiB for reuse. With a fixed threshold of 1 MiB, it gives them back."""
    settings = {"default": {}, "returning": {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}}
    peaks = {
        work: {name: peak(work, 10, "shallow", **variables) for name, variables in settings.items()}
        for work in ("plain", "scored", "fused")
    }
    assert all(run["in_use"] > 0 for runs in peaks.values() for run in runs.values())
    timing.save("memory_allocator", {"peak_mebibytes": peaks})


def test_growth():
    """Resident memory moves with the allocator, so also count the tensors that scoring holds, on a 4-layer model."""
    model, peaks = random_llava.llava("toy"), {}
    for images in (1, 4, 7, 10):
        with uq.observe(model) as run:
            output = model.generate(**random_llava.prompt(model, images), max_new_tokens=32)
        peaks[images] = peak_bytes(functools.partial(run.answers, output), model.device) / 2**20
    assert peaks[10] > peaks[1]
    timing.save("memory_growth", {"scoring_mebibytes": peaks})
