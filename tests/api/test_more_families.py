"""The families in the second table of docs/models.md, each against its stock model under the definition."""

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same, stop_after
from uqkernels.hf.definition import definition

pytestmark = pytest.mark.smoke
FREE = {"max_new_tokens": 5, "eos_token_id": tiny.VISION_START}  # an end token that is never generated
EXACT_ONLY = ("qwen3_5_moe", "qwen4", "qwen4_moe", "lfm2_vl", "llama4_long")


@pytest.fixture(params=tiny.MORE_CONFIGS)
def family(request):
    if request.param.startswith("qwen4") and not hasattr(hf, "Qwen4Config"):
        pytest.skip("this version of transformers has no Qwen4")
    return request.param


def test_generated_and_given_answers_match_the_stock_model(family):
    model, inputs = tiny.build(family), tiny.batch(family, (1, 1))
    stop = stop_after([3, 5], inputs["input_ids"].shape[1])
    generated = uq.generate(model, inputs, CONFIG, stopping_criteria=stop, **FREE)
    assert [len(answer.token_ids) for answer in generated] == [3, 5]
    given = uq.score(model, inputs, [[5], [6, tiny.VISION_START, 7]], CONFIG)
    assert_defined([*generated, *given], family, (1,) * 4, (0, 1, 0, 1))
    # Were the core to make no difference, the comparison would prove nothing.
    assert generated[1].token_masked_logprob != pytest.approx(generated[1].token_logprob, abs=3e-3)


def test_fused_as_the_commands_run_it(family):
    assert_defined(uq.generate(uq.fuse(tiny.build(family)), tiny.batch(family), CONFIG, **FREE), family)


def test_plain_generation_equals_stock(family):
    inputs, options = tiny.batch(family, (1, 1)), {"output_logits": True, "return_dict_in_generate": True, **FREE}
    ours, theirs = (tiny.build(family, name).generate(**inputs, **options) for name in ("uqkernels", "eager"))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


def test_cached_replay_and_claims(family):
    model, inputs, tokenizer = tiny.build(family), tiny.batch(family), tiny.tokenizer(["cat"])
    (claimed,) = uq.score(
        model, inputs, [tokenizer.encode("I see one cat on a big bed")], CONFIG, processor=tokenizer, claims=True
    )
    assert "lens" in claimed.claims[-1].signals
    if family in EXACT_ONLY:
        with pytest.raises(uq.UnsupportedError, match='replay="exact"'):
            uq.generate(model, inputs, CACHED, **FREE)
    else:
        (answer,) = uq.generate(model, inputs, CACHED, **FREE)
        assert_same(answer, uq.score(model, inputs, [answer.token_ids], CACHED)[0])


@pytest.mark.parametrize("family", ["gemma4_shared", "gemma3n", "llama4", "llama4_long", "lfm2_vl"])
def test_given_captions(family):
    (caption,) = uq.token_confidence(tiny.build(family), tiny.batch(family), [[5, 6, 7, 8]])
    stock = definition(tiny.build(family, "eager"), tiny.batch(family), [5, 6, 7, 8], CONFIG.layers, 0.0)
    assert caption.score == pytest.approx(sum(stock.token_logprob), abs=1e-3)
