"""The peak memory of one request on the random LLaVA with 8 layers: `python -m bench.speed.memory WORK IMAGES`.

It prints two peaks, in MiB: the process's resident memory, and what it has taken from `malloc` and not yet freed. The
second is sampled, and needs glibc.
"""

import ctypes
import json
import resource
import sys
import threading
from typing import ClassVar

import uqkernels as uq
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.models import random_llava

TOKENS = 32


class _MallocInfo(ctypes.Structure):
    _NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_: ClassVar = [(name, ctypes.c_size_t) for name in _NAMES]


def _watch_malloc(samples: list[int], stop: threading.Event) -> None:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    while not stop.wait(0.01):
        info = read()
        samples.append(info.uordblks + info.hblkhd)


def _request(work: str, images: int) -> None:
    model = random_llava.llava("shallow")
    inputs, depth = random_llava.prompt(model, images), model.config.text_config.num_hidden_layers
    layers = range(depth * 10 // 32, depth * 25 // 32)
    if work == "plain":
        model.set_attn_implementation("sdpa")
        model.generate(**inputs, max_new_tokens=TOKENS)
    elif work == "eager":
        model.set_attn_implementation("eager")
        three_passes(model, inputs, range(3, 3 + TOKENS), layers, 0.6)
    else:
        model = uq.fuse(model) if work == "fused" else model
        (answer,) = uq.generate(model, inputs, uq.VAUQConfig(layers, 0.6), max_new_tokens=TOKENS)
        assert len(answer.core) == int(576 * images * 0.6)


def peak_mebibytes(work: str, images: int) -> dict[str, float]:
    samples: list[int] = []
    stop = threading.Event()
    threading.Thread(target=_watch_malloc, args=(samples, stop), daemon=True).start()
    _request(work, images)
    stop.set()
    return {"resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, "in_use": max(samples) / 2**20}


if __name__ == "__main__":
    print(json.dumps(peak_mebibytes(sys.argv[1], int(sys.argv[2]))))
