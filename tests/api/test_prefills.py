"""Other ways than one prefill into an empty cache, each against the stock model on the whole conversation."""

import copy

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.serving.test_batch import run, scores_of
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same
from uqkernels.hf.definition import definition, with_answer
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.hf.models.loading import load

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("fused_or_not")]
FREE = {"max_new_tokens": 5, "eos_token_id": tiny.VISION_START}  # an end token that is never generated
PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
CHUNKS_KEEP_THE_IMAGE = tuple(map(int, hf.__version__.split(".")[:2])) >= (5, 27)
TOKENIZER = tiny.tokenizer(["cat"])
SENTENCE = TOKENIZER.encode("I see one cat on a big bed")


def text_of(inputs):
    return {name: x for name, x in inputs.items() if name in PER_TOKEN}


def filled(model, inputs, columns, cache=None):
    """A cache that holds the first `columns` of `inputs`. `generate` fills it, as it knows Qwen's positions."""
    first = {name: x[:, :columns] if name in PER_TOKEN else x for name, x in inputs.items()}
    first = first if (first["input_ids"] == tiny.IMAGE).any() else text_of(first)
    cache = hf.DynamicCache(config=model.config) if cache is None else cache
    model.generate(**first, **{CACHE: cache}, max_new_tokens=1)
    return cache


@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_shared"])
def test_a_second_question_about_a_cached_image(family):
    model, inputs = tiny.build(family), tiny.batch(family, (1, 1))
    expected = uq.generate(model, inputs, CACHED, **FREE)
    cache = filled(model, inputs, inputs["input_ids"].shape[1] - 2, hf.DynamicCache())
    with pytest.raises(uq.UnsupportedError, match=r'lacks its embeddings: use VAUQConfig\(replay="cached"\)'):
        uq.generate(model, text_of(inputs), CONFIG, **{CACHE: cache}, **FREE)
    # The refusal came before the cache was touched.
    answers = uq.generate(model, text_of(inputs), CACHED, **{CACHE: cache}, **FREE)
    for answer, whole in zip(answers, expected, strict=True):
        assert answer.token_ids == whole.token_ids and answer.core
        assert_same(answer, whole)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_the_next_turn_of_a_chat(family, static):
    model, inputs = tiny.build(family), tiny.batch(family)
    cache = hf.StaticCache(model.config, max_cache_len=64) if static else hf.DynamicCache(config=model.config)
    (first,) = uq.generate(model, inputs, CONFIG, **{CACHE: cache}, **FREE)
    chat = with_answer(model, inputs, [*first.token_ids, 11, 12, 13])
    del chat["position_ids"]
    (second,) = uq.generate(model, text_of(chat), CACHED, **{CACHE: cache}, **FREE)
    assert_same(second, uq.generate(model, chat, CACHED, **FREE)[0])
    stock = definition(tiny.build(family, "eager"), chat, second.token_ids, CONFIG.layers, 0.6)
    assert second.token_logprob == pytest.approx(stock.token_logprob, abs=1e-4)


@pytest.mark.parametrize("family", ["llava", "llava_next", "gemma4_shared", "lfm2_vl"])
def test_an_image_after_a_cached_system_prompt_is_exact(family):
    model, inputs = tiny.build(family), tiny.batch(family)
    assert_defined(uq.generate(model, inputs, CONFIG, **{CACHE: filled(model, inputs, 2)}, **FREE), family)


def test_what_a_prefilled_cache_cannot_give():
    model, inputs = tiny.build("llava_next"), tiny.batch("llava_next")
    cache = filled(model, inputs, inputs["input_ids"].shape[1] - 2)
    with pytest.raises(uq.InputError, match="input_ids of the whole conversation"):
        new = {**text_of(inputs), "input_ids": inputs["input_ids"][:, -2:]}
        with uq.observe(model, CACHED):
            model.generate(**new, **{CACHE: cache}, **FREE)
    with pytest.raises(uq.InputError, match="leave pixel_values out"):
        uq.generate(model, inputs, CACHED, **{CACHE: cache}, **FREE)
    with pytest.raises(uq.UnsupportedError, match=r"sliding window: fill a DynamicCache\(\)"):
        uq.generate(model, text_of(inputs), CACHED, **{CACHE: copy.deepcopy(cache)}, **FREE)
    with pytest.raises(uq.UnsupportedError, match="lacks its embeddings"):
        uq.score(model, {**text_of(inputs), CACHE: filled(model, inputs, -2, hf.DynamicCache())}, [[5, 6]], CONFIG)


def test_claims_about_a_cached_image_lack_only_the_lens():
    model, inputs = tiny.build(), tiny.batch()
    options = {"processor": TOKENIZER, "claims": True}
    (whole,) = uq.score(model, inputs, [SENTENCE], CACHED, **options)
    (answer,) = uq.score(model, {**text_of(inputs), CACHE: filled(model, inputs, -2)}, [SENTENCE], CACHED, **options)
    expected = {name: x for name, x in whole.claims[-1].signals.items() if not name.startswith("lens")}
    assert "attention" in expected and answer.claims[-1].signals == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not CHUNKS_KEEP_THE_IMAGE, reason="transformers drops the image from a chunked prefill")
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen3_vl", "qwen3_5", "gemma4_shared"])
def test_chunked_prefill(family, cache):
    model, options = tiny.build(family), {"prefill_chunk_size": 7, "cache_implementation": cache, **FREE}
    assert_defined(uq.generate(model, tiny.batch(family, (1, 2)), CONFIG, **options), family, (1, 2))


def test_claims_after_a_chunked_prefill():
    model, options = tiny.build(), {"processor": TOKENIZER, "claims": True}
    chunked = {**tiny.batch(), "prefill_chunk_size": 7}
    if not CHUNKS_KEEP_THE_IMAGE:
        with pytest.raises(uq.UnsupportedError, match="would drop the image"):
            uq.score(model, chunked, [SENTENCE], CONFIG, **options)
        return
    ours, whole = (uq.score(model, x, [SENTENCE], CONFIG, **options)[0].claims[-1] for x in (chunked, tiny.batch()))
    assert "lens" in whole.signals and ours.signals == pytest.approx(whole.signals, abs=1e-4)


def test_chunks_that_cut_an_image_whose_tokens_see_each_other():
    with pytest.raises(uq.UnsupportedError, match="leave prefill_chunk_size unset"):
        uq.generate(tiny.build("gemma3"), tiny.batch("gemma3"), CONFIG, prefill_chunk_size=7, **FREE)


def test_paligemmas_prompt_cannot_come_in_parts():
    model, inputs = tiny.build("paligemma"), tiny.batch("paligemma")
    for columns, rest, config in ((2, inputs, CONFIG), (-2, text_of(inputs), CACHED)):
        with pytest.raises(uq.UnsupportedError, match="with an empty cache"):
            uq.generate(model, rest, config, **{CACHE: filled(model, inputs, columns)}, **FREE)
    # As in its real prompts, the image comes first, so that a chunk can end exactly where the image does.
    inputs |= {name: x[:, 3:] for name, x in text_of(inputs).items()}
    with pytest.raises(uq.UnsupportedError, match="leave prefill_chunk_size unset"):
        uq.generate(model, inputs, CONFIG, prefill_chunk_size=16, **FREE)


class QuantisedLayer(hf.cache_utils.DynamicLayer):
    """It stores its keys in a form that only it can read."""

    def update(self, keys, values, *args, **kwargs):
        keys, values = super().update(-keys, values, *args, **kwargs)
        return -keys, values


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *(("llava", way) for way in ("no cache", "quantised cache", "prompt lookup", "assistant")),
        *(("gemma3", way) for way in ("no cache", "quantised cache")),
    ],
)
def test_without_a_cache_to_read_the_whole_sequence_is_computed_again(family, way):
    model, inputs = tiny.build(family), tiny.batch(family)

    def options():
        return {
            "no cache": {"use_cache": False},
            "quantised cache": {CACHE: hf.Cache(layers=[QuantisedLayer() for _ in range(4)])},
            "prompt lookup": {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1},
            "assistant": {"assistant_model": tiny.build(family, "eager")},
        }[way] | FREE

    (answer,) = uq.generate(model, inputs, CONFIG, **options())
    assert answer.token_ids == model.generate(**inputs, **options())[0, -5:].tolist() and answer.truncated
    assert_defined([answer], family)
    (ended,) = uq.generate(model, inputs, CONFIG, **options() | {"eos_token_id": answer.token_ids[2]})
    assert ended.token_ids == answer.token_ids[: answer.token_ids.index(answer.token_ids[2]) + 1]
    assert not ended.truncated
    with pytest.raises(uq.UnsupportedError, match='use replay="exact"'):
        uq.generate(model, inputs, CACHED, **options())


def test_early_exit():
    """transformers has it for text-only models."""
    model, inputs = tiny.build("llama"), tiny.batch("llama", (0,))
    (answer,) = uq.generate(model, inputs, CONFIG, assistant_early_exit=2, **FREE)
    assert answer.token_ids == model.generate(**inputs, **FREE)[0, -5:].tolist() and answer.truncated
    assert_defined([answer], "llama", (0,))


def test_latent_attention_whose_cache_holds_no_keys():
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
    text = tiny._text("deepseek_v3", **latent, num_key_value_heads=4, head_dim=8, first_k_dense_replace=4)
    config = tiny._llava(hf.LlavaConfig, text)
    model = tiny.randomise(hf.AutoModelForImageTextToText.from_config(config, attn_implementation="uqkernels"))
    assert_defined(uq.generate(model, tiny.batch("llava", (1, 2)), CONFIG, **FREE), "llava", (1, 2), stock=model)


def test_a_served_batch_without_a_cache(tmp_path):
    loaded = load(tiny.save_llava(tmp_path))
    expected = scores_of(run(loaded, (2, 4, 3), config=CONFIG))
    loaded.model.generation_config.use_cache = False
    found = scores_of(run(loaded, (2, 4, 3), config=CONFIG))
    assert [found[row]["vauq"] for row in range(3)] == pytest.approx(
        [expected[row]["vauq"] for row in range(3)], abs=1e-4
    )


def test_llama4_that_passes_its_plain_length_while_it_answers(monkeypatch):
    monkeypatch.setattr("uqkernels.hf.observe.prompt._ROOM_FOR_QUESTIONS", 0)
    model = tiny.randomise(
        hf.AutoModelForImageTextToText.from_config(
            tiny._llama4(attention_chunk_size=26, floor_scale=28, attn_scale=2.0), attn_implementation="uqkernels"
        )
    )
    for count in (2, 8):  # after 24 tokens of prompt
        (answer,) = uq.generate(model, tiny.batch(), CONFIG, **FREE | {"max_new_tokens": count})
        (given,) = uq.score(model, tiny.batch(), [answer.token_ids], CONFIG)
        assert_defined([answer, given], "llava", (1, 1), (0, 0), stock=model)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "llava_next"])
def test_autocast(family):
    """It is as close to the definition as stock generation is to its own single pass: by bfloat16's rounding."""
    model, inputs, seen = tiny.build(family), tiny.batch(family), []
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    with uq.observe(model, CONFIG) as watching, torch.autocast("cpu"):
        output = model.generate(**inputs, **FREE)
    (answer,) = watching.answers(output)  # outside the block of autocast
    assert set(seen) == {torch.bfloat16}
    with torch.autocast("cpu"):
        expected = definition(model, inputs, answer.token_ids, CONFIG.layers, CONFIG.mask_ratio, answer.core)
    assert_same(answer, expected, 0.1)
    assert expected.token_masked_logprob != pytest.approx(expected.token_logprob, abs=0.3)
    with torch.autocast("cpu"):
        (cached,) = uq.score(model, inputs, [answer.token_ids], CACHED)
    assert cached.masked_entropy == pytest.approx(
        uq.score(model, inputs, [answer.token_ids], CACHED)[0].masked_entropy, abs=0.1
    )


def test_autocast_that_starts_after_generation_is_kept_out():
    with uq.observe(model := tiny.build(), CONFIG) as watching:
        output = model.generate(**tiny.batch(), **FREE)
    with torch.autocast("cpu"):
        answers = watching.answers(output)
    assert_defined(answers, "llava")
