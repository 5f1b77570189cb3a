"""Scoring and generation on LLaVA-1.5 at a quarter of its width, in float32."""

import functools
import itertools

import pytest

import uqkernels as uq
from bench import timing
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.engine import linear
from uqkernels.hf.models import random_llava
from uqkernels.ops import cpu

TOKENS = 32
LAYERS, RATIO = range(10, 25), 0.6


@pytest.fixture(scope="module")
def model():
    return random_llava.llava("quarter")


def generate(model, inputs):
    return model.generate(**inputs, max_new_tokens=TOKENS)


def test_scoring(race, model):
    """Ours is all the work after `generate` returns. Every round has a new image."""
    seeds, found = {name: itertools.count() for name in ("exact", "cached")}, {}

    def observed(replay):
        model.set_attn_implementation("uqkernels")
        inputs = random_llava.prompt(model, seed=next(seeds[replay]))
        with uq.observe(model, uq.VAUQConfig(LAYERS, RATIO, replay=replay)) as run:
            output = generate(model, inputs)
        return inputs, run, output

    def ours(replay):
        inputs, run, output = observed(replay)
        return timing.seconds(lambda: found.update({replay: (inputs, *run.answers(output))}))

    def theirs():
        model.set_attn_implementation("eager")
        inputs, answer = found["exact"]
        values = []
        taken = timing.seconds(lambda: values.extend(three_passes(model, inputs, answer.token_ids, LAYERS, RATIO)))
        assert values[:2] == pytest.approx([answer.entropy, answer.masked_entropy], abs=1e-3)
        assert len(set(values[2]) - set(answer.core)) <= 1  # near-uniform attention can tie at the core's edge
        return taken

    def profile(replay):
        """The share of scoring that goes to the linear layers' products, and to attention."""
        spent = {"linear": 0.0, "linear_token_stats": 0.0, "attention": 0.0}

        def timed(name, kernel, *args):
            start = timing.now()
            result = kernel(*args)
            spent[name] += timing.now() - start
            return result

        run, output = observed(replay)[1:]
        with pytest.MonkeyPatch.context() as patch:
            for name, op in (("linear_token_stats", "linear_token_stats"), ("attention", "packed_attention")):
                patch.setattr(cpu, op, functools.partial(timed, name, getattr(cpu, op)))
            product = linear.multiply
            patch.setattr(linear, "multiply", lambda *args: timed("linear", product, *args))
            whole = timing.seconds(lambda: run.answers(output))
        return {name: seconds / whole for name, seconds in spent.items()}

    medians = race({"exact": lambda: ours("exact"), "authors": theirs, "cached": lambda: ours("cached")}, rounds=3)
    speedups = {replay: medians["authors"] / medians[replay] for replay in ("exact", "cached")}
    shares = {replay: profile(replay) for replay in speedups}
    timing.save("scoring", {"seconds": medians, "times_faster": speedups, "share_of_time": shares})


def test_generation(race, model):
    inputs, outputs = random_llava.prompt(model), {}

    def plain(attention):
        model.set_attn_implementation(attention)
        return timing.seconds(lambda: outputs.update({attention: generate(model, inputs)}))

    def observe():
        with uq.observe(model, uq.VAUQConfig(LAYERS, RATIO)):
            outputs["observed"] = generate(model, inputs)

    def observed():
        model.set_attn_implementation("uqkernels")
        return timing.seconds(observe)

    medians = race(
        {"unobserved": lambda: plain("uqkernels"), "sdpa": lambda: plain("sdpa"), "observed": observed}, rounds=5
    )
    assert outputs["sdpa"].equal(outputs["observed"]) and outputs["sdpa"].equal(outputs["uqkernels"])
    ratios = {name: medians[name] / medians["sdpa"] for name in ("observed", "unobserved")}
    timing.save("generation", {"seconds": medians, "time_over_sdpa": ratios})
