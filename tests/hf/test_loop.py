"""`uq.generate` on the decode loop: stock transformers' tokens, the definition's scores, and when it stands back."""

from unittest import mock

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined, assert_same, stop_after
from uqkernels.engine import layers, loop
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.hf.loop.generating import _AsGenerate
from uqkernels.hf.loop.handover import Handover
from uqkernels.hf.loop.kept_prompts import KeptPrompts
from uqkernels.hf.loop.memory import kept_memory
from uqkernels.hf.loop.runner import Runner
from uqkernels.hf.models.anatomy import CACHE, examine
from uqkernels.ops import cpu_layers
from uqkernels.scoring.plan import score_trace

pytestmark = pytest.mark.smoke
FUSED = ["llava", "llava_next", "llava_onevision", "qwen2_5_vl", "qwen3_vl", "internvl", "idefics3", "smolvlm"]
SPEC = CaptureSpec((1, 2))


@pytest.fixture
def steps():
    with mock.patch.object(Runner, "step", autospec=True, side_effect=Runner.step) as spy:
        yield spy


def stock_tokens(family, inputs, **options):
    output = tiny.build(family, "eager").generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
    return [ids[: ids.index(tiny.END) + 1] if tiny.END in ids else ids for ids in output]


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_every_family_gets_the_stock_tokens(family, steps):
    inputs = tiny.batch(family, (1, 1))
    answers = uq.generate(uq.fuse(tiny.build(family)), inputs, CONFIG, max_new_tokens=6)
    assert [answer.token_ids for answer in answers] == stock_tokens(family, inputs, max_new_tokens=6)
    assert steps.called != family.startswith(("qwen3_5", "qwen4", "lfm2", "llama4"))


@pytest.mark.parametrize("family", FUSED)
def test_a_fused_step_on_a_cpu_is_one_call(family):
    model = uq.fuse(tiny.build(family))
    uq.generate(model, tiny.batch(family), CONFIG, max_new_tokens=1)

    def calls(tokens):
        with mock.patch.object(
            cpu_layers.LayerStack, "run", autospec=True, side_effect=cpu_layers.LayerStack.run
        ) as run:
            found = uq.generate(model, tiny.batch(family), CONFIG, max_new_tokens=tokens, min_new_tokens=tokens)
        return run.call_count, found

    (fewer, _), (more, answers) = calls(2), calls(5)
    assert more - fewer == 3
    assert_defined(answers, family)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "bad_words_ids": [[40]]},
        {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "min_p": 0.01, "sequence_bias": [[[tiny.END], 3.0]]},
        {"forced_eos_token_id": tiny.END, "cache_implementation": "static"},
        {"max_new_tokens": 300, "min_new_tokens": 300},
        {"stopping_criteria": [hf.MaxLengthCriteria(30)]},
        {"stopping_criteria": [hf.MaxLengthCriteria(50)]},
        {"stopping_criteria": [type("Own", (hf.MaxLengthCriteria,), {})(30)]},
    ],
    ids=["penalties", "sampling", "forced end", "more than is set aside", "shorter", "longer", "a subclass"],
)
def test_options_give_the_stock_tokens_and_leave_the_same_random_state(options, steps):
    inputs, options = tiny.batch(counts=(1, 1, 1)), {"max_new_tokens": 12, **options}
    torch.manual_seed(3)
    expected, state = stock_tokens("llava", inputs, **options), torch.get_rng_state()
    torch.manual_seed(3)
    answers = uq.generate(uq.fuse(tiny.build()), inputs, CONFIG, **options)
    assert [answer.token_ids for answer in answers] == expected and torch.get_rng_state().equal(state)
    assert steps.called


def test_finished_answers_leave_the_batch(steps):
    inputs = tiny.batch(counts=(1, 2, 1))
    stop = stop_after((1, 4, 2), inputs["input_ids"].shape[1])
    answers = uq.generate(tiny.build(), inputs, CONFIG, max_new_tokens=9, stopping_criteria=stop)
    assert [len(call.args[1]) for call in steps.call_args_list] == [3, 2, 1, 1]
    assert_defined(answers, "llava", (1, 2, 1))


@pytest.mark.parametrize("cause", ["beams", "a cache", "scores", "a hook", "lookup", "autocast"])
def test_what_the_loop_does_not_know_is_generated_with_one_prefill(cause, steps):
    model, towers = tiny.build(), []
    model.model.vision_tower.register_forward_hook(lambda *_: towers.append(1))
    options = {
        "beams": {"num_beams": 2}, "a cache": {CACHE: hf.DynamicCache()}, "lookup": {"prompt_lookup_num_tokens": 2},
        "scores": {"output_scores": True, "return_dict_in_generate": True},
    }.get(cause, {})  # fmt: skip
    if cause == "a hook":
        model.get_decoder().norm.register_forward_hook(lambda *_: None)
    with torch.autocast("cpu", enabled=cause == "autocast"):
        answers = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=3, **options)
    assert (steps.call_count, towers, len(answers[0].token_ids)) == (0, [1], 3)


def start(model, family, count, seed, tokens, memory, spec=SPEC, kept=None, inputs=None):
    handover = Handover(model, examine(model), spec, memory=memory, kept=kept)
    inputs = inputs or tiny.batch(family, [count], [seed])
    prefilled = handover.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens)
    return prefilled, prefilled.start(_AsGenerate(prefilled, None), closes=True)


@pytest.mark.parametrize("family", ["llava_next", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_generations_join_and_leave_whatever_they_record(family, fused):
    model = uq.fuse(tiny.build(family)) if fused else tiny.build(family)
    memory, running = kept_memory(examine(model)), []
    joining = {0: (1, 0, 7, SPEC), 2: (2, 1, 2, CaptureSpec((0, 1, 2), detail=True)), 3: (0, 2, 6, SPEC)}
    for step in range(9):
        if step in joining:
            running.append(start(model, family, *joining[step][:3], memory, joining[step][3]))
        going = [generation for _, generation in running if generation.running]
        for generation, result in zip(going, loop.step(running[0][0].runner, going), strict=True):
            generation.advance(*result)
    answers = [score_trace(prefilled.trace(generation), CONFIG)[0] for prefilled, generation in running]
    assert [len(answer.token_ids) for answer in answers] == [7, 2, 6]
    assert_defined(answers, family, (1, 2, 0))


def longer(inputs, tokens):
    more = {name: torch.nn.functional.pad(x, (0, len(tokens))) for name, x in inputs.items() if "type_ids" in name}
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens])], 1)
    return {**inputs, **more, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "smolvlm", "gemma3"])
@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_kept_keys_give_the_scores_of_a_fresh_prompt(family, fused):
    model = uq.fuse(tiny.build(family)) if fused else tiny.build(family)
    memory, kept, spec = kept_memory(examine(model)), KeptPrompts(1000), CaptureSpec((1, 2), prompt_layer=2)

    def ask(inputs):
        prefilled, generation = start(model, family, 0, 0, 4, memory, spec, kept, inputs)
        fresh, _ = start(model, family, 0, 0, 4, memory, spec, None, inputs)
        is_image = prefilled.prompt.is_image
        torch.testing.assert_close(prefilled.states[is_image], fresh.states[is_image], atol=1e-4, rtol=1e-4)
        loop.finish(prefilled.runner, generation)
        (answer,) = score_trace(prefilled.trace(generation), CONFIG)
        assert_same(answer, *uq.generate(tiny.build(family), inputs, CONFIG, max_new_tokens=4, min_new_tokens=4))
        kept.keep(prefilled.prompt, [*inputs["input_ids"][0].tolist(), *answer.token_ids], prefilled.states)
        return prefilled.cached_tokens, answer.token_ids

    first = tiny.batch(family)
    length, (cached, said) = first["input_ids"].shape[1], ask(first)
    assert cached == 0
    assert ask(longer(first, [*said, 7, 8, 9]))[0] == length + 4
    assert ask(first)[0] == length - 1
    assert ask({**first, "pixel_values": first["pixel_values"].flip(-1)})[0] == 0, "another photo, the same tokens"
    second_image = ask(tiny.batch(family, (2,)))[0]
    assert second_image == (0 if family == "gemma3" else length - 4)


def test_a_hook_that_comes_in_mid_answer_is_not_skipped():
    model, rows = uq.fuse(tiny.build()), []

    def add_hook(ids, scores):
        if ids.shape[1] == tiny.batch()["input_ids"].shape[1] + 2:
            model.get_decoder().layers[1].mlp.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
        return scores

    answers = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=5, min_new_tokens=5, logits_processor=[add_hook])
    assert rows[:3] == [1, 1, 1] and len(rows) == 4
    assert_defined(answers, "llava")


@pytest.mark.parametrize("fault", ["differs", "raised"])
def test_a_faulty_stack_is_found_out_once(fault, monkeypatch):
    run = layers.CpuLayers.run

    def faulty(self, first, caches, x, rotation, rows):
        return run(self, first, caches, x, rotation[::-1] if fault == "differs" else (), rows)

    monkeypatch.setattr(layers.CpuLayers, "run", faulty)
    model = uq.fuse(tiny.build())
    with pytest.warns(UserWarning, match=f"runs its own layers.*{fault}") as caught:
        answers = [uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=3)[0] for _ in range(2)]
    assert len(caught) == 1
    assert_defined(answers, "llava", (1, 1), (0, 0))
