"""The peak resident memory of one request on the quarter-width LLaVA: `python -m bench.memory WORK IMAGES`."""

import resource
import sys

import uqkernels as uq
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.models import random_llava

TOKENS = 32
CONFIG = uq.VAUQConfig(range(10, 25), 0.6)


def peak_mebibytes(work: str, images: int) -> float:
    model = random_llava.llava("quarter")
    inputs = random_llava.prompt(model, images)
    if work == "scored":
        (answer,) = uq.generate(model, inputs, CONFIG, max_new_tokens=TOKENS)
        assert len(answer.core) == int(576 * images * 0.6)
    elif work == "plain":
        model.set_attn_implementation("sdpa")
        model.generate(**inputs, max_new_tokens=TOKENS)
    else:
        model.set_attn_implementation("eager")
        three_passes(model, inputs, range(3, 3 + TOKENS), range(10, 25), 0.6)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


if __name__ == "__main__":
    print(peak_mebibytes(sys.argv[1], int(sys.argv[2])))
