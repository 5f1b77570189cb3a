"""What VAUQ adds to a 32-token answer from LLaVA-1.5-7B, beside the alternatives."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

import uqkernels as uq
from bench.gpu.llava import Llava
from bench.gpu.rig import Measurements, Rig, Timer, check
from bench.timing import seconds
from uqkernels import ops
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models import random_llava
from uqkernels.hf.models.anatomy import CACHE

_MODES = ("exact", "cached")
_STEPS_TARGET = 1.5


def _observed(llava: Llava, tokens: int, mode: str) -> tuple[Any, Tensor]:
    with uq.observe(llava.model, uq.VAUQConfig(replay=mode)) as run:
        output = llava.generate(tokens)
    return run, output


def _three_passes(llava: Llava, answer: uq.Answer) -> tuple[float, float, list[int]]:
    config = answer.config
    return three_passes(llava.model, llava.inputs, answer.token_ids, config.layers, config.mask_ratio)


def _agreement(llava: Llava, answer: uq.Answer) -> dict[str, Any]:
    with llava.under("eager"):
        entropy, masked_entropy, core = _three_passes(llava, answer)
    return {
        "logprob_error": llava.check_logprobs(answer.token_ids, answer.token_logprob),
        "masked_logprob_error": llava.check_logprobs(answer.token_ids, answer.token_masked_logprob, answer.core),
        "entropy_error": abs(answer.entropy - entropy),
        "masked_entropy_error": abs(answer.masked_entropy - masked_entropy),
        "share_of_core_in_common": len(set(core) & set(answer.core)) / len(core),
    }


def _eager(llava: Llava, answer: uq.Answer) -> dict[str, Any]:
    """Added latency is observed generation and scoring, less plain generation under SDPA."""
    rig, tokens = llava.rig, len(answer.token_ids)
    agreement = _agreement(llava, answer)
    pending = {}

    def generating(mode: str) -> float:
        return seconds(lambda: pending.update({mode: _observed(llava, tokens, mode)}))

    def scoring(mode: str) -> float:
        if mode not in pending:  # Every other round runs backwards, after one that used its observation.
            generating(mode)
        run, output = pending.pop(mode)
        return seconds(partial(run.answers, output))

    # Five perturbed images and questions, sampled as one batch. Its helper models are left out.
    five = [random_llava.prompt(llava.model, seed=seed) for seed in range(5)]
    batch = {name: torch.cat([inputs[name] for inputs in five]) for name in five[0]}
    timers: dict[str, Timer] = {
        "first token, sdpa": llava.timed_under("sdpa", partial(llava.generate, 1)),
        "answer, sdpa": llava.timed_under("sdpa", partial(llava.generate, tokens)),
        "answer, unobserved": rig.eager(partial(llava.generate, tokens)),
        **{
            f"{name}, {mode}": partial(f, mode)
            for mode in _MODES
            for name, f in (("observed", generating), ("scoring", scoring))
        },
        "three passes": llava.timed_under("eager", partial(_three_passes, llava, answer)),
        "VL-Uncertainty's generations": llava.timed_under(
            "sdpa", partial(llava.model.generate, **batch, max_new_tokens=tokens, do_sample=True)
        ),
    }
    times = rig.race(timers, rounds=5)
    step = (times["answer, sdpa"] - times["first token, sdpa"]) / (tokens - 1)
    result = {"seconds": times, "decode_step_seconds": step, **agreement}
    for mode in _MODES:
        scored = times[f"scoring, {mode}"]
        # Generation that is faster than SDPA's does not pay for the scoring.
        added = scored + max(0.0, times[f"observed, {mode}"] - times["answer, sdpa"])
        result[f"{mode}_added_seconds"] = added
        result[f"{mode}_added_steps"] = added / step
        result[f"{mode}_speedup_over_three_passes"] = times["three passes"] / scored
        result[f"{mode}_speedup_over_vl_uncertainty"] = times["VL-Uncertainty's generations"] / added
    return {**result, "target": _STEPS_TARGET, "met": rig.verdict(result["cached_added_steps"] <= _STEPS_TARGET)}


@dataclass
class _Watching:
    """The tap of an observed decode step."""

    layers: range
    mass: Tensor

    def attend(self, call: Call) -> Tensor:
        return call.run(self.mass if call.layer in self.layers else None)


def _graphed_step(llava: Llava, tokens: int, layers: range | None = None) -> Timer:
    """One decode step against a static cache, under the current attention; observed if there are `layers`."""
    model, start = llava.model, llava.prompt_length
    cache = StaticCache(config=model.config, max_cache_len=start + tokens)
    with llava.under("sdpa"):
        token = model(**llava.inputs, **{CACHE: cache}, logits_to_keep=1).logits.argmax(-1)
    inputs = {"input_ids": token, "position_ids": torch.full_like(token, start), CACHE: cache}
    if layers is not None:
        inputs[TAP] = _Watching(layers, torch.zeros(1, start + tokens, device=token.device))

    def step() -> None:
        logits = model(**inputs).logits[:, -1]
        if layers is not None:
            ops.token_stats(logits, token[0])

    replay = llava.rig.capture(step)

    def timer() -> float:
        for layer in cache.layers:  # Each replay takes the next slot.
            layer.cumulative_length.fill_(start)
        return seconds(replay, tokens - 1)

    return timer


def _graphed_replay(llava: Llava, tokens: int) -> Timer:
    """The device's work in a cached replay: selection, one decoder pass and the entropies.

    `answers()` waits for the device to plan the pass and to return lists, so only these parts can be captured.
    """
    model, seen = llava.model, {}
    decoder = model.get_decoder()
    run, output = _observed(llava, tokens, "cached")
    with decoder.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True):
        (answer,) = run.answers(output)
    rows = seen["inputs_embeds"].shape[1]
    seen["attention_mask"] = Mask((1, 1, rows, rows), model.dtype, model.device)  # The tap has the real one.
    mass, targets = torch.tensor([answer.image_attention], device=model.device), output[:, -tokens:]
    eligible, latest = torch.ones_like(mass, dtype=torch.bool), {}

    def work() -> None:
        ops.topk_mask(mass, eligible, answer.config.mask_ratio)
        hidden = decoder(**seen).last_hidden_state[:, -tokens:]
        latest["logprob"] = ops.linear_token_stats(hidden, model.lm_head.weight, targets).logprob

    replay = llava.rig.capture(work)
    replay()
    check([latest["logprob"][0]], [mass.new_tensor(answer.token_masked_logprob)], 1e-2)
    return llava.rig.eager(replay, 8)


def _in_graphs(llava: Llava, answer: uq.Answer) -> dict[str, Any]:
    tokens = len(answer.token_ids)
    timers = {
        "step": _graphed_step(llava, tokens),
        "observed step": _graphed_step(llava, tokens, answer.config.layers),
        "replay": _graphed_replay(llava, tokens),
    }
    with llava.under("sdpa"):
        timers["step, sdpa"] = _graphed_step(llava, tokens)
    times = llava.rig.race(timers, rounds=5)
    step = min(times["step"], times["step, sdpa"])
    steps = (times["replay"] + (tokens - 1) * max(0.0, times["observed step"] - step)) / step
    met = llava.rig.verdict(steps <= _STEPS_TARGET)
    return {"seconds": times, "cached_added_steps": steps, "target": _STEPS_TARGET, "met": met}


def measurements(rig: Rig) -> Measurements:
    llava = Llava(rig)
    (answer,) = uq.generate(llava.model, llava.inputs, max_new_tokens=rig.pick(32, 2))
    yield "eager", partial(_eager, llava, answer)
    # Last, since a capture that fails can leave the device unusable.
    yield "in CUDA graphs", partial(_in_graphs, llava, answer)
