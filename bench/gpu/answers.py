"""The calls that users make, at LLaVA-1.5-7B's shape: `uq.generate` on a fused model, beside stock transformers."""

import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import uqkernels as uq
from bench.gpu.models import Inputs, Llava, RandomModel
from bench.gpu.processor import DESCRIPTION, llava_processor
from bench.gpu.rig import Measurements, Rig
from bench.timing import now, seconds
from uqkernels.api.generating import start_scoring
from uqkernels.baselines.three_passes import three_passes

Contestant = Callable[[Inputs], dict[str, float]]


def stock(subject: RandomModel, name: str, tokens: int, **options: Any) -> Contestant:
    """An unscored answer under `sdpa`."""

    def contestant(inputs: Inputs) -> dict[str, float]:
        with subject.under("sdpa"):
            return {name: seconds(partial(subject.generate, inputs, tokens, **options))}

    return contestant


def scored(subject: RandomModel, mode: str, tokens: int) -> Contestant:
    """`uq.generate`. Nothing inside it is timed, since that would make the host wait."""
    generate = partial(uq.generate, subject.model, config=uq.VAUQConfig(replay=mode), max_new_tokens=tokens)
    return lambda inputs: {f"{mode}, {tokens} tokens": seconds(partial(generate, inputs))}


def scoring(subject: RandomModel, name: str, mode: str, processor: Any = None, **options: Any) -> Contestant:
    """All the work after the last token. With a `processor`, that includes the claims."""

    def contestant(inputs: Inputs) -> dict[str, float]:
        config = uq.VAUQConfig(replay=mode)
        return {name: seconds(start_scoring(subject.model, inputs, config, None, processor, bool(processor), options))}

    return contestant


def against(rig: Rig, times: dict[str, list[float]], baseline: str, ours: str, target: float) -> dict[str, Any]:
    ratios = [theirs / own for theirs, own in zip(times[baseline], times[ours], strict=True)]
    speedup = statistics.median(ratios)
    found = {"speedup": speedup, "lowest": min(ratios), "highest": max(ratios), "rounds": times}
    return {**found, "target": target, "met": rig.verdict(speedup >= target)}


def _first_answers(subject: RandomModel, tokens: int) -> dict[str, Any]:
    """From a loaded model to full speed, and the result against the stock model's. Run it twice for a warm cache."""
    # A fused layer or a graph that fails its check would leave the plain path to be timed.
    warnings.filterwarnings("error", ".*(without a CUDA graph|its own layers)")
    inputs, start = subject.prompt(), now()
    (answer,) = uq.generate(uq.fuse(subject.model), inputs, uq.VAUQConfig(replay="cached"), max_new_tokens=tokens)
    ready = now() - start
    (exact,) = uq.generate(subject.model, inputs, max_new_tokens=tokens)
    return {
        "logprob_error": subject.check_logprobs(inputs, answer.token_ids, answer.token_logprob),
        "masked_logprob_error": subject.check_logprobs(inputs, exact.token_ids, exact.token_masked_logprob, exact.core),
        "seconds_to_full_speed": ready,
        "met": subject.rig.verdict(ready <= 5),
    }


def _step(subject: RandomModel, tokens: int) -> float:
    """The difference between a longer and a shorter answer, for each token."""
    times = subject.rounds([scored(subject, "cached", count) for count in (tokens, 2 * tokens)], count=3)
    return statistics.median(long - short for short, long in zip(*times.values(), strict=True)) / tokens


def _steps(subject: RandomModel, tokens: int) -> dict[str, Any]:
    rig, model, text = subject.rig, subject.model, subject.model.config.text_config
    with rig.timing():
        step = _step(subject, tokens)
        times = subject.rounds([scoring(subject, mode, mode, max_new_tokens=tokens) for mode in ("cached", "exact")])
    # The weights, and the keys and values of the shortest prompt, so the share is if anything too low.
    read = sum(x.nbytes for part in (model.get_decoder().layers, model.lm_head) for x in part.parameters())
    width = text.num_key_value_heads * text.hidden_size // text.num_attention_heads
    read += 2 * text.num_hidden_layers * width * model.dtype.itemsize * subject.prompt()["input_ids"].shape[1]
    share, in_steps = read / step / rig.copy_bandwidth, {x: statistics.median(own) / step for x, own in times.items()}
    return {
        "step_seconds": step, "share_of_copy_bandwidth": share, "bandwidth_met": rig.verdict(share >= 0.85),
        "cached_score_in_steps": in_steps["cached"], "score_met": rig.verdict(in_steps["cached"] <= 1.2),
        "exact_score_in_steps": in_steps["exact"], "rounds": times,
    }  # fmt: skip


def _whole(subject: RandomModel, tokens: int) -> dict[str, Any]:
    config, ids = uq.preset(subject.model), list(range(5, 5 + tokens))

    def authors(own: Inputs) -> dict[str, float]:
        with subject.under("eager"):
            work = partial(three_passes, subject.model, own, ids, config.layers, config.mask_ratio)
            return {"the authors' three passes": seconds(work)}

    with subject.rig.timing():
        times = subject.rounds([stock(subject, "stock", tokens), scored(subject, "cached", tokens), authors])
    return against(subject.rig, times, "stock", f"cached, {tokens} tokens", 3)


def _claims(llava: Llava, tokens: int) -> dict[str, Any]:
    """The model is made to say a description. Its claims' segments share the cached replay's pass."""
    processor = llava_processor()
    ids = processor.tokenizer.encode(llava.rig.pick(DESCRIPTION, " A cat sleeps on a sofa."))
    steps = iter(())

    def say(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal steps
        if (token := next(steps, None)) is None:
            token = next(steps := iter(ids))
        scores[:, token] = torch.inf
        return scores

    options, inputs = {"max_new_tokens": len(ids), "logits_processor": [say]}, llava.prompt()
    with llava.rig.timing():
        alone, found = (
            uq.generate(llava.model, inputs, uq.VAUQConfig(replay="cached"), processor=processor, claims=on, **options)[
                0
            ]
            for on in (False, True)
        )
        pairs = zip(alone.token_masked_logprob, found.token_masked_logprob, strict=True)
        if not (error := statistics.fmean(abs(a - b) for a, b in pairs)) < 0.25 or not found.claims:
            raise AssertionError(f"the claims are {found.claims}, and they moved the replay by {error:.3g}")
        times, step = llava.rounds([scoring(llava, "claims", "cached", processor, **options)]), _step(llava, tokens)
    in_steps = statistics.median(times["claims"]) / step
    return {"claims": len(found.claims), "in_steps": in_steps, "met": llava.rig.verdict(in_steps <= 2), "rounds": times}


def of_model(subject: RandomModel, tokens: int) -> Measurements:
    yield "first answers", partial(_first_answers, subject, tokens)
    yield "a step and a score", partial(_steps, subject, tokens)
    yield "against eager transformers", partial(_whole, subject, tokens)


def measurements(rig: Rig) -> Measurements:
    llava, tokens = Llava(rig), rig.pick(32, 2)
    yield from of_model(llava, tokens)
    yield "claims", partial(_claims, llava, tokens)
