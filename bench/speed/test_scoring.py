"""Scoring on LLaVA-1.5 at a quarter of its width, in float32. The authors' three passes bypass `uq.fuse`."""

import itertools

import pytest

import uqkernels as uq
from bench import timing
from bench.speed.kernel_profile import profiled
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.models import random_llava

TOKENS, ROUNDS = 32, 5
LAYERS, RATIO = range(10, 25), 0.6


def test_scoring(race, hardware):
    """Ours is all the work after `generate` returns. Every round has a new image."""
    model = uq.fuse(random_llava.llava("quarter"))
    seeds, found = {name: itertools.count() for name in ("exact", "cached")}, {}
    profiles = {"exact": [], "cached": []}

    def ours(replay):
        model.set_attn_implementation("uqkernels")
        inputs = random_llava.prompt(model, seed=next(seeds[replay]))
        with uq.observe(model, uq.VAUQConfig(LAYERS, RATIO, replay=replay)) as run:
            output = model.generate(**inputs, max_new_tokens=TOKENS)
        with profiled(hardware) as profile:
            found[replay] = (inputs, *run.answers(output))
        profiles[replay].append(profile)
        return profile["all"]

    def theirs():
        model.set_attn_implementation("eager")
        inputs, answer = found["exact"]
        values = []
        taken = timing.seconds(lambda: values.extend(three_passes(model, inputs, answer.token_ids, LAYERS, RATIO)))
        assert values[:2] == pytest.approx([answer.entropy, answer.masked_entropy], abs=1e-3)
        assert len(set(values[2]) - set(answer.core)) <= 1  # near-uniform attention can tie at the core's edge
        return taken

    seconds = race({"exact": lambda: ours("exact"), "authors": theirs, "cached": lambda: ours("cached")}, ROUNDS)
    exact, cached = (found[replay][1] for replay in profiles)
    assert cached.token_ids == exact.token_ids and cached.entropy == pytest.approx(exact.entropy, abs=1e-4)
    means = {
        replay: {name: sum(one[name] for one in own[-ROUNDS:]) / ROUNDS for name in own[0]}
        for replay, own in profiles.items()
    }
    timing.save("scoring", {"limits": hardware, "seconds": seconds, "profiles": means})
