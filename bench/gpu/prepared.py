"""A cached score under `uq.prepare` and a static cache, where the decode step and the side pass run from CUDA graphs.

The baseline is the same model's compiled step under `sdpa`. A rehearsal traces both, and captures pretend graphs.
"""

import contextlib
import warnings
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import CompileConfig

import uqkernels as uq
from bench.gpu import pretend_graphs
from bench.gpu.models import Llava
from bench.gpu.rig import Measurements, Rig
from bench.gpu.scoring import in_steps, plain, scored
from uqkernels.hf.engine.graphs import Graphs


def _cached(llava: Llava, tokens: int) -> dict[str, Any]:
    rig, config = llava.rig, uq.VAUQConfig(replay="cached")
    compiling = rig.pick(CompileConfig(), CompileConfig(backend="aot_eager", mode=None))
    compiling._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": compiling}
    uq.prepare(llava.model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", "a side pass")  # It would run eagerly, which is not what this step times.
        if rig.rehearse:
            stack.enter_context(mock.patch.multiple(torch.cuda, **pretend_graphs.replacements(lambda call: None, [])))
        spy = partial(mock.patch.object, Graphs, autospec=True)
        captures = stack.enter_context(spy("_capture", side_effect=Graphs._capture))

        inputs = llava.prompt(rig.pick(7, 1))  # longer than any that is timed
        (answer,) = uq.generate(llava.model, inputs, config, max_new_tokens=tokens, **options)
        if not captures.called:
            raise AssertionError("the side pass was not captured")
        errors = {"logprob_error": llava.check_logprobs(inputs, answer.token_ids, answer.token_logprob)}
        (uncaptured,) = uq.score(llava.model, inputs, [answer.token_ids], config)
        pairs = zip(answer.token_masked_logprob, uncaptured.token_masked_logprob, strict=True)
        errors["masked_logprob_error"] = error = sum(abs(a - b) for a, b in pairs) / tokens
        if not error < 0.25:
            raise AssertionError(f"the captured replay is {error:.3g} from the eager one")

        times = llava.rounds([plain(llava, "sdpa", tokens, **options), scored(llava, "cached", tokens, **options)])
    # More than one capture means that the cache moved between requests, since all of them are in one bucket.
    return {**in_steps(rig, times, ("cached",)), **errors, "captures": captures.call_count}


def measurements(rig: Rig) -> Measurements:
    yield "cached", partial(_cached, Llava(rig), rig.pick(32, 2))
