"""25 beams of 20 tokens after 576 image tokens, against transformers' beam search."""

import torch

from bench import timing
from uqkernels.hf.branches import beams
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.models import random_llava
from uqkernels.hf.models.anatomy import CACHE

BEAMS, TOKENS = 25, 20


def ours(model, inputs, tokens=TOKENS):
    model.set_attn_implementation("uqkernels")
    return beams.search(SharedPrompts(model, inputs, tokens), BEAMS)


def stock(model, inputs, tokens=TOKENS, count=BEAMS):
    model.set_attn_implementation("sdpa")
    return model.generate(
        **inputs, max_new_tokens=tokens, num_beams=count, num_return_sequences=count,
        length_penalty=0.0, output_scores=True, return_dict_in_generate=True,
    )  # fmt: skip


def test_shared_prefix_search(benchmark):
    model = random_llava.llava("shallow")
    inputs, results, seconds = random_llava.prompt(model), {}, {}
    stock(model, inputs, tokens=2, count=2)  # a warm-up: a whole one would take minutes

    def timed(search):
        return timing.seconds(lambda: results.update({search: search(model, inputs)}))

    def contest():
        # Ours on either side of the one long run, and the slower of the two counts.
        before, seconds["transformers"], after = timed(ours), timed(stock), timed(ours)
        seconds["uqkernels"] = max(before, after)

    benchmark.pedantic(contest, rounds=1)
    found, expected = results[ours], results[stock]
    assert torch.equal(found.tokens[0], expected.sequences[:, -TOKENS:])
    torch.testing.assert_close(found.scores[0], expected.sequences_scores, atol=1e-3, rtol=0)

    stock_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in expected[CACHE].layers)
    figures = {
        "prompt_tokens": inputs["input_ids"].shape[1],
        "seconds": seconds,
        "speedup": seconds["transformers"] / seconds["uqkernels"],
        "cache_bytes": {"transformers": stock_bytes, "uqkernels": found.cache_bytes},
        "cache_share": found.cache_bytes / stock_bytes,
    }
    timing.save("beams", figures)
