"""A scored answer beside an unscored one from stock transformers with a static cache, whose step is compiled."""

from functools import partial
from typing import Any

from transformers import CompileConfig

import uqkernels as uq
from bench.gpu.answers import against, scored, stock
from bench.gpu.models import Llava, Qwen, RandomModel
from bench.gpu.rig import Measurements, Rig


def _race(kind: type[RandomModel], rig: Rig, tokens: int) -> dict[str, Any]:
    subject, compiling = kind(rig), rig.pick(CompileConfig(), CompileConfig(backend="eager", mode=None))
    compiling._compile_all_devices = True
    inputs = subject.prompt()
    with rig.timing():
        (answer,) = uq.generate(uq.fuse(subject.model), inputs, max_new_tokens=tokens)
        error = subject.check_logprobs(inputs, answer.token_ids, answer.token_logprob)
        # Every prompt gets a cache of one size, so that the step is compiled once.
        slots = subject.prompt(8)["input_ids"].shape[1] + tokens
        compiled = stock(
            subject, "stock", tokens, cache_implementation="static", compile_config=compiling, max_cache_len=slots
        )
        times = subject.rounds([compiled, scored(subject, "cached", tokens)])
    return {**against(rig, times, "stock", f"cached, {tokens} tokens", 1.2), "logprob_error": error}


def measurements(rig: Rig) -> Measurements:
    for kind in (Llava, Qwen):
        yield kind.__name__, partial(_race, kind, rig, rig.pick(32, 2))
