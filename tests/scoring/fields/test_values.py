"""A field's probability without JSON's punctuation, against the stock model's whole distribution."""

import math

import pytest
import torch

import uqkernels as uq
from tests.scoring.fields.test_constraint import byte_level_tokenizer
from tests.support import tiny
from tests.support.checks import CONFIG
from uqkernels.scoring.claims.doubt import DEFAULT

pytestmark = pytest.mark.smoke
QUOTES, OPENINGS, DIGITS = ['"', '",', '"}', '":'], ['Ġ"', 'Ġ"$'], [*"0123456789.", '.",']
PIECES = '{ " a ": Ġ"$ 5 .", Ġ" b ": Ġ" x y ", Ġ" c ": Ġ 1 2 , Ġ" d ": Ġ" ", Ġ" e ": Ġ t r u e } </s>'.split()  # noqa: SIM905


@pytest.mark.parametrize("family", ["llava", "qwen3_5"])
def test_a_value_is_weighed_without_the_punctuation_that_shares_its_tokens(family):
    tokenizer, inputs = byte_level_tokenizer(), tiny.batch(family)
    ids = tokenizer.convert_tokens_to_ids(PIECES)
    (answer,) = uq.score(tiny.build(family), inputs, [ids], CONFIG, processor=tokenizer, claims=True)
    assert answer.text == '{"a": "$5.", "b": "xy", "c": 12, "d": "", "e": true}'

    def force(before, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(ids[before.shape[1] - length]), 0)

    length = inputs["input_ids"].shape[1]
    options = {"max_new_tokens": len(ids), "output_logits": True, "return_dict_in_generate": True}
    logits = tiny.build(family, "eager").generate(**inputs, logits_processor=[force], **options).logits

    def p(index, pieces=None):
        tokens = tokenizer.convert_tokens_to_ids(pieces or [PIECES[index]])
        return logits[index][0].double().softmax(0)[tokens].sum().item()

    steps = {
        "a": [p(4) / p(4, OPENINGS), p(5), p(6)],
        "b": [p(11), p(12), p(13, QUOTES)],
        "c": [p(18), p(19), 1 - p(20, DIGITS)],
        "d": [p(25, QUOTES)],
        "e": [p(30), p(31), p(32), p(33)],
    }
    for name, own in steps.items():
        expected = {"value_surprise": math.prod(own), "weakest_token": min(own), "ending": own[-1]}
        for signal, probability in expected.items():
            odds = math.log((1 - probability) / probability)
            assert answer.fields[name].signals[signal] == pytest.approx(odds, abs=1e-3), (name, signal)


def test_one_bad_digit_is_not_averaged_away():
    def judged(*probabilities):
        odds = [math.log((1 - p) / p) for p in (math.prod(probabilities), min(probabilities))]
        signals = {"value_surprise": odds[0], "weakest_token": odds[1], "lens_contrast": 0.3}
        return DEFAULT.judge(uq.Claim("x", 0, 1, math.nan, False, "field", "total", signals, [], []))

    assert not judged(*[0.999] * 40).doubtful
    assert judged(*[0.999] * 40, 0.3).doubt >= judged(0.999, 0.3).doubt > 0.65
