import pytest
import torch

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same, stop_after

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("fused_or_not")]
EVERY = [*tiny.FAMILIES, "vipllava"]
WITH_KEYS = [family for family in EVERY if family != "qwen3_5"]
RAGGED = (2, 1, 0, 1)
FREE = {"max_new_tokens": 6, "eos_token_id": tiny.VISION_START}  # an end token that is never generated


def ragged(model, family, config, **options):
    inputs = tiny.batch(family, RAGGED)
    stop = stop_after([3, 6, 4, 1], inputs["input_ids"].shape[1])
    answers = uq.generate(model, inputs, config, stopping_criteria=stop, **FREE, **options)
    assert [len(answer.token_ids) for answer in answers] == [3, 6, 4, 1]
    return answers


@pytest.mark.parametrize("family", EVERY)
def test_one_prompt_matches_the_stock_model(family):
    (answer,) = uq.generate(tiny.build(family), tiny.batch(family), CONFIG, **FREE)
    assert_defined([answer], family)
    # Were the core to make no difference, the comparison would prove nothing.
    assert answer.token_masked_entropy != pytest.approx(answer.token_entropy, abs=3e-3)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", EVERY)
def test_ragged_batch_matches_the_stock_model(family, cache):
    assert_defined(ragged(tiny.build(family), family, CONFIG, cache_implementation=cache), family, RAGGED)


@pytest.mark.parametrize("family", EVERY)
def test_given_answers_match_the_stock_model(family):
    given = [[5, 6, 7], [8], [9, 10], [11, 12, 13, 14, 15, tiny.END]]
    answers = uq.score(tiny.build(family), tiny.batch(family, RAGGED, side="right"), given, CONFIG)
    assert [answer.token_ids for answer in answers] == given
    assert_defined(answers, family, RAGGED)


@pytest.mark.parametrize("family", EVERY)
def test_beams_match_the_stock_model(family):
    answers = uq.generate(
        tiny.build(family), tiny.batch(family, (1, 1)), CONFIG, num_beams=3, num_return_sequences=2, **FREE
    )
    assert_defined(answers, family, (1, 1, 1, 1), (0, 0, 1, 1))


@pytest.mark.parametrize("family", WITH_KEYS)
def test_cached_row_of_a_batch_equals_the_prompt_alone(family):
    model = tiny.build(family)
    for seed, (answer, count) in enumerate(zip(ragged(model, family, CACHED), RAGGED, strict=True)):
        assert_same(answer, uq.score(model, tiny.batch(family, [count], [seed]), [answer.token_ids], CACHED)[0])


@pytest.mark.parametrize("family", ["llava_onevision", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_video(family):
    answers = uq.generate(tiny.build(family), tiny.batch(family, (1, 2), video=True), CONFIG, **FREE)
    assert all(answer.core for answer in answers)
    assert_defined(answers, family, (1, 2), video=True)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", [*EVERY, *tiny.TEXT_CONFIGS])
def test_plain_generation_equals_stock(family, cache):
    inputs = tiny.batch(family, (0, 0, 0) if family in tiny.TEXT_CONFIGS else RAGGED)
    stock = "eager" if family in ("vipllava", "gemma2", "gpt_oss") else "sdpa"  # SDPA has no cap and no sinks
    options = {"output_logits": True, "return_dict_in_generate": True, **FREE}
    ours = tiny.build(family).generate(**inputs, **options, cache_implementation=cache)
    theirs = tiny.build(family, stock).generate(**inputs, **options)
    assert ours.sequences.equal(theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.TEXT_CONFIGS)
def test_text_only_models_score_their_entropy(family):
    model, inputs = tiny.build(family), tiny.batch(family, (0, 0))
    generated = uq.generate(model, inputs, **FREE)
    for answers in (generated, uq.score(model, inputs, [answer.token_ids for answer in generated])):
        assert_defined(answers, family, (0, 0))
        assert all(a.vauq == a.entropy == a.masked_entropy and a.core == [] for a in answers)
