"""Every way of generating scores as the definition says, or is refused by name."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same, stop_after
from uqkernels.hf.definition import definition
from uqkernels.hf.models.anatomy import CACHE

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("fused_or_not")]


@pytest.fixture
def model():
    return tiny.build()


def test_answer_follows_from_its_token_values(model):
    (a,) = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=5)
    assert a.entropy == pytest.approx(sum(a.token_entropy) / 5)
    assert a.image_information == pytest.approx(sum(a.token_masked_entropy) / 5 - a.entropy)
    assert a.vauq == pytest.approx(a.entropy - 0.6 * a.image_information)
    assert (len(a.core), len(a.image_attention), a.risk, a.config) == (9, 16, None, CONFIG)


@pytest.mark.parametrize(("config", "tokens", "decoder_runs"), [(CONFIG, 4, 2), (CACHED, 2, 1), (CACHED, 1, 2)])
def test_work_after_generation(model, config, tokens, decoder_runs):
    with uq.observe(model, config) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=tokens)
    tower, rows = [], []
    model.model.vision_tower.register_forward_pre_hook(lambda *_: tower.append(1))
    model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: rows.append(kwargs["inputs_embeds"].shape[1]), with_kwargs=True
    )
    (answer,) = run.answers(output)
    assert (len(tower), len(rows)) == (0, decoder_runs)
    prompt = output.shape[1] - tokens
    recomputed = prompt - answer.core[0] - len(answer.core) if config is CONFIG else prompt - 19
    assert rows[-1] == recomputed + tokens - 1


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3", "qwen2_5_vl"])
@torch.no_grad()
def test_cached_replay_is_the_stock_model_on_a_cut_cache(family):
    inputs, stock = tiny.batch(family, (2,)), tiny.build(family, "eager")
    (answer,) = uq.generate(tiny.build(family), inputs, CACHED, max_new_tokens=5, min_new_tokens=5)
    without_last = definition(stock, inputs, answer.token_ids[:-1], CACHED.layers, CACHED.mask_ratio)
    assert answer.core == without_last.core
    assert answer.image_attention == pytest.approx(without_last.image_attention, abs=1e-4)

    ids = torch.cat([inputs["input_ids"], torch.tensor([answer.token_ids[:-1]])], dim=1)
    whole = {**inputs, **{name: F.pad(x, (0, 4)) for name, x in inputs.items() if name.endswith("type_ids")}}
    whole.update(input_ids=ids, attention_mask=torch.ones_like(ids))
    positions = stock._prepare_position_ids_for_generation(ids, dict(whole))
    cut = int((ids[0] == tiny.IMAGE).nonzero().max()) + 1
    head = {name: x[:, :cut] if x.shape == ids.shape else x for name, x in whole.items()}
    cache = stock(**head, position_ids=positions[..., :cut], use_cache=True)[CACHE]
    mask = torch.ones_like(ids).index_fill(1, torch.tensor(answer.core), 0)
    logits = stock(
        input_ids=ids[:, cut:], attention_mask=mask, position_ids=positions[..., cut:], **{CACHE: cache}
    ).logits
    expected = torch.special.entr(logits[0, -5:].softmax(-1)).sum(-1)
    assert answer.token_masked_entropy == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("ratio", [0.0, 0.01, 1.0])
def test_extreme_ratios(model, ratio):
    (answer,) = uq.generate(model, tiny.batch(), replace(CONFIG, mask_ratio=ratio), max_new_tokens=3)
    assert len(answer.core) == {0.0: 0, 0.01: 1, 1.0: 16}[ratio]
    assert (answer.token_masked_entropy == answer.token_entropy) == (ratio == 0)
    assert_defined([answer], "llava")


def test_prompt_that_ends_in_the_core(model):
    inputs = {name: x if name == "pixel_values" else x[:, :19] for name, x in tiny.batch().items()}
    config = replace(CONFIG, mask_ratio=1.0)
    for answer in (*uq.generate(model, inputs, config, max_new_tokens=3), *uq.score(model, inputs, [[5, 6]], config)):
        assert_same(answer, definition(model, inputs, answer.token_ids, config.layers, 1.0))


def test_sampling_reads_raw_logits_and_leaves_the_tokens_alone(model):
    options = {"do_sample": True, "temperature": 0.5, "top_k": 5, "repetition_penalty": 2.0, "num_return_sequences": 2}
    inputs = tiny.batch(counts=(1, 1))  # transformers 5.17 mixes up a prompt's several images when it repeats them
    torch.manual_seed(1)
    plain = tiny.build(attention="sdpa").generate(**inputs, max_new_tokens=5, min_new_tokens=5, **options)
    torch.manual_seed(1)
    answers = uq.generate(model, inputs, CONFIG, max_new_tokens=5, min_new_tokens=5, **options)
    assert [answer.token_ids for answer in answers] == plain[:, -5:].tolist()
    assert_defined(answers, "llava", (1, 1, 1, 1), (0, 0, 1, 1))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("pad_is_end", [False, True])
def test_end_token_counts_and_padding_does_not(model, pad_is_end, beams):
    inputs = tiny.batch(counts=(1, 1, 1))
    end = uq.generate(model, inputs, CONFIG, max_new_tokens=2, num_beams=beams)[0].token_ids[1]
    options = {"eos_token_id": end, "pad_token_id": end if pad_is_end else 0, "num_beams": beams, "length_penalty": 0.0}
    answers = uq.generate(model, inputs, CONFIG, max_new_tokens=7, **options)
    assert {answer.truncated for answer in answers} == {True, False}
    for answer in answers:
        assert answer.token_ids.count(end) == (not answer.truncated) == (answer.token_ids[-1] == end)
    assert_defined(answers, "llava", (1, 1, 1))


def test_a_generated_pad_token_is_part_of_the_answer(model):
    (answer,) = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=3, sequence_bias=[[[5], 99.0]], pad_token_id=5)
    assert answer.token_ids == [5, 5, 5]


def test_stop_strings(model):
    tokenizer, inputs = tiny.tokenizer(), tiny.batch(counts=(1, 1))
    free = uq.generate(model, inputs, CONFIG, max_new_tokens=8)
    stop = tokenizer.decode(free[0].token_ids[1:3])
    options = {"stop_strings": [stop], "tokenizer": tokenizer, "pad_token_id": tiny.END}
    answers = uq.generate(model, inputs, CONFIG, max_new_tokens=8, **options)
    assert [a.token_ids for a in answers] == [free[0].token_ids[:3], free[1].token_ids]
    assert [a.truncated for a in answers] == [False, True]
    assert_defined(answers, "llava", (1, 1))


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize("config", [CONFIG, CACHED], ids=["exact", "cached"])
@pytest.mark.parametrize("cache_returned", [False, True])
def test_a_step_that_is_undone_does_not_count(monkeypatch, through_generate, family, config, cache_returned):
    """What transformers does on MPS and on compiled CUDA."""

    class Event:
        def __init__(self, **_):
            self.record = self.synchronize = lambda: None

    model, inputs, steps = tiny.build(family), tiny.batch(family, (1, 2)), []
    options = {"max_new_tokens": 9, "stopping_criteria": stop_after([4, 2], inputs["input_ids"].shape[1])}
    expected = uq.generate(model, inputs, config, **options)
    monkeypatch.setattr(hf.generation.utils.DeferredStopCheck, "is_supported", lambda *a, **k: True)
    monkeypatch.setattr(torch, "Event", Event)
    options["logits_processor"] = [lambda ids, scores: steps.append(1) or scores]
    answers = uq.generate(model, inputs, config, **options, return_dict_in_generate=cache_returned)
    assert len(steps) == 5
    for answer, other in zip(answers, expected, strict=True):
        assert_same(answer, other)


def test_streaming_from_a_worker_thread(model):
    streamer = hf.TextIteratorStreamer(tiny.tokenizer(), skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(uq.generate, model, tiny.batch(), CONFIG, max_new_tokens=5, streamer=streamer)
        assert "".join(streamer) == tiny.tokenizer().decode(job.result()[0].token_ids)
    assert_defined(job.result(), "llava")


def test_threads_in_lockstep_on_one_model():
    model, barrier = tiny.build("qwen2_5_vl"), threading.Barrier(3, timeout=60)

    def together(ids, scores):
        barrier.wait()
        return scores

    def work(seed):
        inputs = tiny.batch("qwen2_5_vl", [1 + seed % 2], [seed])
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "logits_processor": [together]}
        return uq.generate(model, inputs, CONFIG, **options)[0] if seed < 2 else model.generate(**inputs, **options)

    with ThreadPoolExecutor(3) as pool:
        *answers, _unobserved = pool.map(work, range(3))
    assert_defined(answers, "qwen2_5_vl", (1, 2))


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_as_the_stock_model(family, dtype):
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tiny.batch(family).items()}
    (answer,) = uq.generate(tiny.build(family, dtype=dtype), inputs, CONFIG, max_new_tokens=12, min_new_tokens=12)
    settings = (answer.token_ids, CONFIG.layers, CONFIG.mask_ratio, answer.core)
    half = definition(tiny.build(family, "eager", dtype), inputs, *settings)
    full = definition(tiny.build(family, "eager"), tiny.batch(family), *settings)
    for field in ("token_logprob", "token_masked_logprob", "token_masked_entropy", "image_attention"):
        ours, stock, exact = (torch.tensor(getattr(x, field)) for x in (answer, half, full))
        assert (ours - exact).norm() <= 2 * (stock - exact).norm(), field


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["lm_head"]])
def test_peft(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
    answers = uq.generate(wrapped, tiny.batch(), CONFIG, max_new_tokens=4)
    given = uq.score(wrapped, tiny.batch(), [answers[0].token_ids], CONFIG)
    with pytest.raises(uq.UnsupportedError, match="adapter_names"):
        uq.generate(wrapped, tiny.batch(), CONFIG, max_new_tokens=2, adapter_names=["__base__"])
    assert_defined(answers + given, "llava", (1, 1), (0, 0), stock=wrapped.merge_and_unload())


def test_logits_changed_by_the_outer_model():
    class Cooled(hf.LlavaForConditionalGeneration):
        def forward(self, input_ids=None, pixel_values=None, attention_mask=None, position_ids=None, **kwargs):
            output = super().forward(input_ids, pixel_values, attention_mask, position_ids, **kwargs)
            output.logits = output.logits * 2
            return output

    model = tiny.build()
    model.__class__ = Cooled
    assert_defined(uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=4), "llava", stock=model)


def test_inference_mode_during_generation_only(model):
    with torch.inference_mode(), uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=3)
    assert_defined(run.answers(output), "llava")


def test_answer_that_outgrows_the_mass_buffer(model):
    inputs = tiny.batch()
    inputs["input_ids"] = F.pad(inputs["input_ids"], (1021 - inputs["input_ids"].shape[1], 0), value=7)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    (answer,) = uq.generate(model, inputs, CONFIG, max_new_tokens=7, min_new_tokens=7)
    assert_same(answer, definition(model, inputs, answer.token_ids, CONFIG.layers, CONFIG.mask_ratio))


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("static", [False, True])
def test_the_callers_cache_is_left_alone_and_released(family, static):
    model = tiny.build(family)
    cache = hf.StaticCache(model.config, max_cache_len=40) if static else hf.DynamicCache(config=model.config)
    with uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(family), max_new_tokens=4, **{CACHE: cache})

    def contents(cache):
        leaves = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves if isinstance(x, torch.Tensor | int)]

    before, alive = contents(cache), weakref.ref(cache)
    gc.disable()  # it must not take a collection
    try:
        run.answers(output)
        torch.testing.assert_close(contents(cache), before, rtol=0, atol=0)
        del cache
        assert alive() is None
    finally:
        gc.enable()
