"""25 beams of 20 tokens that share the prompt's keys, beside transformers' beam search."""

from functools import partial
from typing import Any

import uqkernels as uq
from bench.gpu.models import Llava
from bench.gpu.rig import Measurements, Rig
from bench.timing import seconds
from uqkernels.hf.branches.beams import Continuations, search
from uqkernels.hf.branches.shared_prompts import SharedPrompts


def _search(rig: Rig, beams: int, tokens: int) -> dict[str, Any]:
    llava = Llava(rig)
    inputs = llava.prompt()
    uq.fuse(llava.model)

    def ours() -> Continuations:
        return search(SharedPrompts(llava.model, inputs, tokens), beams)

    def theirs() -> float:
        with llava.under("sdpa"):
            return seconds(
                partial(llava.generate, inputs, tokens, num_beams=beams, num_return_sequences=beams, length_penalty=0.0)
            )

    # In bfloat16 two searches part at the first near tie, so check the scores of our own best and worst beams.
    found = ours()
    error = max(
        llava.check_logprobs(inputs, found.tokens[0, i].tolist(), found.logprob[0, i].tolist()) for i in (0, -1)
    )
    times = rig.race({"ours": rig.eager(ours), "transformers": theirs}, rounds=3)
    peaks = {"ours": rig.peak_bytes(ours), "transformers": rig.peak_bytes(theirs)}
    speedup = times["transformers"] / times["ours"]
    return {"seconds": times, "speedup": speedup, "peak_bytes": peaks, "logprob_error": error}


def measurements(rig: Rig) -> Measurements:
    beams, tokens = rig.pick((25, 20), (3, 2))
    yield f"{beams} beams of {tokens} tokens", partial(_search, rig, beams, tokens)
