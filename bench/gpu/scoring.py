"""What VAUQ and claims add to an eagerly generated answer from LLaVA-1.5-7B, beside the alternatives."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import uqkernels as uq
from bench.gpu.models import Inputs, Llava, RandomModel
from bench.gpu.processor import DESCRIPTION, llava_processor
from bench.gpu.rig import Measurements, Rig
from bench.timing import now, seconds
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.backend import NAME

_STEPS_TARGET = 1.5

Contestant = Callable[[Inputs], dict[str, float]]


def plain(subject: RandomModel, implementation: str, tokens: int, **options: Any) -> Contestant:
    """An unscored answer, and its decode step, which is counted from its first token to its last."""

    def contestant(inputs: Inputs) -> dict[str, float]:
        first = []

        def note_first_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            first.extend([] if first else [now()])
            return scores

        with subject.under(implementation):
            start = now()
            subject.generate(inputs, tokens, logits_processor=[note_first_token], **options)
            end = now()
        return {f"answer, {implementation}": end - start, f"step, {implementation}": (end - first[0]) / (tokens - 1)}

    return contestant


def scored(subject: RandomModel, mode: str, tokens: int, **options: Any) -> Contestant:
    """The calls that a user makes: `generate` under `uq.observe`, and then `answers()`."""

    def contestant(inputs: Inputs) -> dict[str, float]:
        start = now()
        with uq.observe(subject.model, uq.VAUQConfig(replay=mode)) as run:
            output = subject.generate(inputs, tokens, **options)
        return {f"observed, {mode}": now() - start, f"scoring, {mode}": seconds(partial(run.answers, output))}

    return contestant


def in_steps(rig: Rig, times: dict[str, list[float]], modes: tuple[str, ...]) -> dict[str, Any]:
    """The cost in decode steps, against the fastest unscored answer. The target is for both of the cached figures."""
    medians = {name: statistics.median(own) for name, own in times.items()}
    step = min(value for name, value in medians.items() if name.startswith("step"))
    fastest = min((name for name in medians if name.startswith("answer")), key=medians.__getitem__)
    result: dict[str, Any] = {"seconds": medians, "rounds": times, "decode_step_seconds": step}
    for mode in modes:
        rounds = zip(times[f"observed, {mode}"], times[f"scoring, {mode}"], times[fastest], strict=True)
        result[f"{mode}_scoring_steps"] = medians[f"scoring, {mode}"] / step
        result[f"{mode}_added_steps"] = statistics.median(a + b - unscored for a, b, unscored in rounds) / step
    met = max(result["cached_scoring_steps"], result["cached_added_steps"]) <= _STEPS_TARGET
    return {**result, "target": _STEPS_TARGET, "met": rig.verdict(met)}


def eager(subject: RandomModel, tokens: int) -> dict[str, Any]:
    inputs = subject.prompt()
    (answer,) = uq.generate(subject.model, inputs, max_new_tokens=tokens)
    ids, config = answer.token_ids, answer.config
    errors = {
        "logprob_error": subject.check_logprobs(inputs, ids, answer.token_logprob),
        "masked_logprob_error": subject.check_logprobs(inputs, ids, answer.token_masked_logprob, answer.core),
    }
    with subject.under("eager"):
        core = three_passes(subject.model, inputs, ids, config.layers, config.mask_ratio)[2]

    def authors(own: Inputs) -> dict[str, float]:
        with subject.under("eager"):
            work = partial(three_passes, subject.model, own, ids, config.layers, config.mask_ratio)
            return {"three passes": seconds(work)}

    def five_samples(own: Inputs) -> dict[str, float]:
        """VL-Uncertainty's five images and questions, sampled as one batch. Its helper models are left out."""
        batch = {name: torch.cat([x] * 5) for name, x in own.items()}
        with subject.under("sdpa"):
            return {"VL-Uncertainty": seconds(partial(subject.generate, batch, tokens, do_sample=True))}

    modes = ("exact", "cached")
    contestants = [plain(subject, name, tokens) for name in ("sdpa", NAME)] + [
        scored(subject, x, tokens) for x in modes
    ]
    with subject.rig.timing():
        result = in_steps(subject.rig, subject.rounds([*contestants, authors, five_samples]), modes)
    times = result["seconds"]
    for mode in modes:
        result[f"{mode}_speedup_over_three_passes"] = times["three passes"] / times[f"scoring, {mode}"]
        result[f"{mode}_speedup_over_vl_uncertainty"] = times["VL-Uncertainty"] / times[f"scoring, {mode}"]
    return {**result, **errors, "share_of_core_in_common": len(set(core) & set(answer.core)) / len(core)}


def _claims(llava: Llava) -> dict[str, Any]:
    """The model is made to say a description. Its claims' segments share the cached replay's pass."""
    processor = llava_processor()
    ids = processor.tokenizer.encode(llava.rig.pick(DESCRIPTION, " A cat sleeps on a sofa."))

    def answer(inputs: Inputs, claims: bool) -> tuple[uq.Answer, float]:
        start = inputs["input_ids"].shape[1]
        config = uq.VAUQConfig(replay="cached")
        with llava.rig.timing(), uq.observe(llava.model, config, processor=processor, claims=claims) as run:
            output = llava.generate(inputs, len(ids), prefix_allowed_tokens_fn=lambda _, own: [ids[len(own) - start]])
        generated = now()
        return run.answers(output)[0], now() - generated

    inputs = llava.prompt()
    (alone, _), (found, _) = answer(inputs, False), answer(inputs, True)
    error = statistics.fmean(
        abs(a - b) for a, b in zip(alone.token_masked_logprob, found.token_masked_logprob, strict=True)
    )
    if not error < 0.25 or not any("check" in claim.signals for claim in found.claims):
        raise AssertionError(f"the claims are {found.claims}, and they moved the replay by {error:.3g}")
    with llava.rig.timing():
        times = llava.rounds([lambda own: {"with claims": answer(own, True)[1], "without": answer(own, False)[1]}])
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        "seconds": medians,
        "claims": len(found.claims),
        "time_over_none": medians["with claims"] / medians["without"],
    }


def measurements(rig: Rig) -> Measurements:
    llava = Llava(rig)
    yield "eager", partial(eager, llava, rig.pick(32, 2))
    yield "claims", partial(_claims, llava)
