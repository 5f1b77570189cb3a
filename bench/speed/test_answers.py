"""A scored answer from the real SmolVLM-256M at one tile, beside an unscored one from stock transformers."""

import contextlib
import functools
from pathlib import Path

import pytest
import torch

import uqkernels as uq
from bench import timing
from bench.speed.kernel_profile import profiled
from uqkernels.files.images import read_image
from uqkernels.hf.models.features import FeatureStore

PHOTO = Path(__file__).parents[2] / "examples" / "photos" / "coffee.png"
CACHED = uq.VAUQConfig(replay="cached")
TOKENS, STEPS = 64, 8


@pytest.fixture
def inputs(fused):
    return fused.prompts([[read_image(PHOTO)]], ["Describe this image in detail."])


def exactly(tokens):
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}


def test_whole_answer(race, hardware, fused, unfused, inputs):
    """From the pixels to the last token, or to the score. No vision features are kept between rounds."""
    outputs, answers = [], []

    def stock():
        outputs.append(unfused.model.generate(**inputs, **exactly(TOKENS))[0, -TOKENS:].tolist())

    def ours():
        answers.extend(uq.generate(fused.model, inputs, CACHED, **exactly(TOKENS)))

    unfused.model.set_attn_implementation("sdpa")
    fused.model.set_attn_implementation("uqkernels")
    seconds = race({"stock": lambda: timing.seconds(stock), "ours": lambda: timing.seconds(ours)}, rounds=6)
    with profiled(hardware) as profile:
        ours()

    unfused.model.set_attn_implementation("uqkernels")
    (expected,) = uq.score(unfused.model, inputs, [outputs[0]], CACHED)
    assert all(tokens == outputs[0] for tokens in (*outputs, *(answer.token_ids for answer in answers)))
    assert [answer.entropy for answer in answers] == pytest.approx([expected.entropy] * len(answers), abs=1e-4)
    assert [answer.vauq for answer in answers] == pytest.approx([expected.vauq] * len(answers), abs=1e-3)
    timing.save("answer", {"tokens": TOKENS, "limits": hardware, "seconds": seconds, "profile": profile})


def test_decode_step(race, hardware, fused, unfused, inputs):
    """The time from one token to the next. Stored vision features keep the rounds short.

    It is counted from the second token, since a request's first step also compares the 16-bit copies.
    """
    outputs = []

    def generate(model, attention, way, on_token):
        def criterion(ids, scores, **_):
            on_token()
            return torch.zeros(1, dtype=torch.bool)

        model.set_attn_implementation(attention)
        options = {"max_new_tokens": STEPS + 2, "do_sample": False, "stopping_criteria": [criterion]}
        if way == "loop":
            return outputs.append(uq.generate(model, inputs, CACHED, **options)[0].token_ids)
        with uq.observe(model, CACHED) if way == "observed" else contextlib.nullcontext():
            outputs.append(model.generate(**inputs, **options)[0, -STEPS - 2 :].tolist())

    def step(*how):
        stamps = []
        generate(*how, lambda: stamps.append(timing.now()))
        return (stamps[STEPS + 1] - stamps[1]) / STEPS

    def profile_of_a_step():
        """Profiles from the second token to the last."""
        found, tokens = [], iter(range(-1, STEPS + 1))
        with contextlib.ExitStack() as stack:

            def on_token():
                if (token := next(tokens)) == 0:
                    found.append(stack.enter_context(profiled(hardware)))
                elif token == STEPS:
                    stack.close()

            generate(fused.model, "uqkernels", "loop", on_token)
        return {name: value / STEPS for name, value in found[0].items()}

    contestants = {
        f"{kind}, {way}": functools.partial(step, loaded.model, "sdpa" if way == "sdpa" else "uqkernels", way)
        for kind, loaded in (("unfused", unfused), ("fused", fused))
        for way in ("sdpa", "unobserved", "observed", "loop")
    }
    weights = (*fused.model.get_decoder().layers.parameters(), fused.model.lm_head.weight)
    as_many_bytes = torch.ones(sum(x.numel() for x in weights) // 2)
    contestants["read"] = lambda: timing.seconds(as_many_bytes.sum, STEPS)
    with FeatureStore().attach(fused.model), FeatureStore().attach(unfused.model):
        seconds = race(contestants, rounds=16)
        profile = profile_of_a_step()
    assert all(output == outputs[0] for output in outputs)
    timing.save("decode_step", {"limits": hardware, "seconds": seconds, "profile": profile})
