"""Every family and every way of generating, held to the definition on a GPU. `make gpu-check` runs this.

With no GPU, two families run on a pretend one.
"""

import contextlib

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_same
from tests.support.pretend import PretendGPUs
from uqkernels.hf.branches import beams
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.definition import definition
from uqkernels.hf.loop.drafts import Prefix
from uqkernels.hf.loop.runner import Runner
from uqkernels.hf.loop.sampling import sample
from uqkernels.hf.models.anatomy import CACHE

pytestmark = pytest.mark.filterwarnings("error:.*(without a CUDA graph|its own layers)")
REAL = torch.cuda.is_available()
FUSED = ["llava", "qwen2_5_vl", "qwen3_vl", "internvl", "smolvlm"] if REAL else ["qwen3_vl"]
FAMILIES = tiny.EVERY_FAMILY if REAL else ["internvl", "paligemma"]
FIVE, TOLERANCE = {"max_new_tokens": 5, "min_new_tokens": 5}, 1e-3


@contextlib.contextmanager
def on_the_gpu(family, counts=(1, 1), dtype=torch.float32):
    model, inputs = tiny.build(family, dtype=dtype), tiny.batch(family, counts)
    with torch.backends.cudnn.flags(allow_tf32=False) if REAL else PretendGPUs():
        yield (
            uq.fuse(model.cuda()),
            {name: x.to("cuda", dtype if x.is_floating_point() else None) for name, x in inputs.items()},
        )


def defined(family, seed, token_ids, core=None, dtype=torch.float32):
    """By the stock model on the CPU. Rounding may swap two tokens at the core's edge, so it can be given."""
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tiny.batch(family, [1], [seed]).items()}
    return definition(tiny.build(family, "eager", dtype), inputs, token_ids, CONFIG.layers, CONFIG.mask_ratio, core)


def check(family, answers):
    for seed, answer in enumerate(answers):
        assert_same(answer, defined(family, seed, answer.token_ids, answer.core), TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    if family == "gemma3n":
        pytest.importorskip("timm")
    with on_the_gpu(family) as (model, inputs):
        answers = uq.generate(model, inputs, CONFIG, **FIVE)
        given = uq.score(model, inputs, [answer.token_ids for answer in answers], CONFIG)
    check(family, answers)
    check(family, given)


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fused_layers_in_16_bits_are_as_close_as_the_stock_ones(family, dtype):
    with on_the_gpu(family, (1,), dtype) as (model, inputs):
        (answer,) = uq.generate(model, inputs, CONFIG, max_new_tokens=12, min_new_tokens=12)
    half, full = (defined(family, 0, answer.token_ids, answer.core, to) for to in (dtype, torch.float32))
    for field in ("token_logprob", "token_masked_logprob", "image_attention"):
        ours, stock, exact = (torch.tensor(getattr(x, field)) for x in (answer, half, full))
        assert (ours - exact).norm() <= 2 * (stock - exact).norm(), field


WAYS = {
    "sampling": lambda: {"do_sample": True, "top_k": 9, "repetition_penalty": 1.3},
    "beams": lambda: {"num_beams": 3},
    "own cache": lambda: {CACHE: hf.DynamicCache()},
    "no cache": lambda: {"use_cache": False},
    "static cache": lambda: {"cache_implementation": "static", "disable_compile": True},
}


@pytest.mark.parametrize("way", [*WAYS, "plain layers", "observe", "cached"])
def test_each_way_of_generating(way):
    with on_the_gpu("llava") as (model, inputs):
        if way == "observe":
            with uq.observe(model, CONFIG) as run:
                output = model.generate(**inputs, **FIVE)
            answers = run.answers(output)
        else:
            model, config = uq.unfuse(model) if way == "plain layers" else model, CACHED if way == "cached" else CONFIG
            answers = uq.generate(model, inputs, config, **FIVE, **WAYS.get(way, dict)())
    if way != "cached":
        return check("llava", answers)
    for answer, on_cpu in zip(
        answers, uq.generate(tiny.build(), tiny.batch(counts=(1, 1)), CACHED, **FIVE), strict=True
    ):
        assert_same(answer, on_cpu, TOLERANCE)


def test_samples_beams_and_drafts():
    def results(model, inputs):
        drawn, found = (
            sample(model, inputs, [1, 2], 3, max_new_tokens=4, state_layer=2),
            beams.search(SharedPrompts(model, inputs, 4), 3),
        )
        drafts = SharedPrompts(model, inputs, 8).drafts()
        logits = [drafts.logits([Prefix(0, ids), Prefix(1, ids[::-1])]) for ids in ([5, 6, 7], [5, 6, 7, 8], [5, 9])]
        return drawn.token_ids, [x.cpu() for x in (drawn.logprob, drawn.states, found.tokens, found.scores, *logits)]

    with on_the_gpu("llava") as given:
        found = results(*given)
    expected = results(tiny.build(attention="uqkernels"), tiny.batch(counts=(1, 1)))
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], atol=TOLERANCE, rtol=TOLERANCE)


def test_sampling_goes_on_after_a_failed_capture(monkeypatch):
    decode = Runner._decode

    def waits(self, stack, tokens, *rest):
        tokens["inputs_embeds"].sum().item()
        return decode(self, stack, tokens, *rest)

    monkeypatch.setattr(Runner, "_decode", waits)
    with on_the_gpu("llava") as (model, inputs), pytest.warns(UserWarning, match="without a CUDA graph"):
        answers = uq.generate(model, inputs, CONFIG, **FIVE, do_sample=True)
    torch.cuda.empty_cache()
    check("llava", answers)
