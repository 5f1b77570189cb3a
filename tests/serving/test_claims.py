"""Claims in a batch: their values, their cost, and their place in the text that the client got."""

import math

import pytest

import uqkernels as uq
from tests.scoring.claims.test_signals import answer_with
from tests.serving.servers import photo
from tests.serving.test_batch import passes, run, scores_of, text_of  # noqa: F401  (a fixture)
from tests.support import tiny
from tests.support.checks import CACHED
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.scoring.calibration import SETTINGS, FittedRule
from uqkernels.scoring.config import resolve
from uqkernels.serving import claims
from uqkernels.serving.decoding import Choice
from uqkernels.serving.options import ScoreOptions

pytestmark = pytest.mark.smoke
TEXT = "\n A cat sees 2 owls by a sign. A dog"
CLAIMS = ScoreOptions(claims=True)


@pytest.fixture
def say(monkeypatch, loaded):
    """Makes every row say this text, then its end token. Returns the tokens."""

    def script(text):
        ids = [*loaded.tokenizer(text, add_special_tokens=False).input_ids, tiny.END]
        monkeypatch.setattr(Choice, "draw", lambda self, scores: ids[len(self.ids)])
        return ids

    return script


def cut(events, number=0):
    content, found = text_of(events, number), scores_of(events)[number]["claims"]
    assert all(content[own["start"] : own["stop"]] == own["text"] for own in found)
    return [own["text"] for own in found]


def test_rows_with_and_without_claims_share_one_pass(loaded, say, passes):  # noqa: F811
    ids, lengths = say(TEXT), (30, 30, 30, 50)
    events = run(loaded, lengths, wanted=[CLAIMS, ScoreOptions(), CLAIMS, CLAIMS], config=CACHED)
    found = scores_of(events)
    assert len(passes) == 2 and found[1].keys() == {"vauq", "entropy", "image_information"}
    assert cut(events, 3) == ["cat", "2", "owls", "sign", "dog"]
    for number, text in ((0, "A?"), (2, "Ccc?"), (3, "D?")):
        inputs, own = loaded.prompts([[photo(number)]], [text]), ids[: lengths[number]]
        (alone,) = answer_with("generated", loaded.model, inputs, [own], loaded.processor)
        assert cut(events, number) == [claim.text for claim in alone.claims]
        for served, claim in zip(found[number]["claims"], alone.claims, strict=True):
            assert served["signals"] == pytest.approx(claim.signals, abs=1e-3)
        assert found[number]["doubt"] == pytest.approx(alone.doubt, abs=1e-4)


def test_a_batch_that_asks_for_no_claims_does_no_work_for_them(loaded, monkeypatch, passes):  # noqa: F811
    monkeypatch.setattr("uqkernels.scoring.plan.Texts", None)
    assert None not in [own["vauq"] for own in scores_of(run(loaded, (3, 3), config=CACHED)).values()]
    assert passes == [2]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        (TEXT, " by a sign", ["cat", "2", "owls"]),
        (TEXT, "s by", ["cat", "2", "owl"]),
        (TEXT, "\n", []),
        (" 12\nQuestion: how many more are there", "\nQuestion: how many more", ["12"]),
    ],
)
def test_a_stop_string_holds_no_claim(loaded, say, text, stop, expected):
    say(text)
    events = run(loaded, [60], wanted=[CLAIMS], stop=(stop,))
    assert text_of(events, 0) == text.partition(stop)[0] and cut(events) == expected


def test_fields_have_their_claims_doubts_when_one_row_is_cut_off(loaded, say):
    say(' {"a": "x", "b": 25}')
    found = scores_of(run(loaded, (18, 40), wanted=[ScoreOptions(claims=True, fields=True)] * 2))
    for number, names in enumerate((["a"], ["a", "b"])):
        fields, own = found[number]["fields"], found[number]["claims"]
        assert list(fields) == [claim["name"] for claim in own] == names
        assert [(x["doubt"], x["doubtful"]) for x in fields.values()] == [(x["doubt"], x["doubtful"]) for x in own]


def calibration_for(loaded, **fitted):
    settings = {**dict.fromkeys(SETTINGS), "model": "tiny", **describe_model(loaded.model)}
    return uq.Calibration(resolve(examine(loaded.model), CACHED)[0], settings, **fitted)


def test_a_calibration_for_fields_sets_their_doubts(loaded, say):
    say('{"a": "x"}')
    rules = {"field": FittedRule({}, math.log(3), threshold=0.8)}
    calibration = calibration_for(loaded, weights=(), bias=0.0, unit="field", rules=rules)
    found = scores_of(
        run(loaded, (20, 20), wanted=[ScoreOptions(fields=True), ScoreOptions()], calibration=calibration)
    )
    assert (found[0]["fields"]["a"]["doubt"], found[0]["fields"]["a"]["doubtful"]) == (pytest.approx(0.75), False)
    assert found[1].keys() == {"vauq", "entropy", "image_information"}


def test_a_risk_that_needs_reask_is_the_same_with_and_without_claims(loaded, say):
    say(" 2")
    calibration = calibration_for(loaded, weights=(0.0, 0.1, 0.0), bias=0.0, reask=True)
    plain, claimed = (
        scores_of(run(loaded, [9], ["How many are there?"], [wanted], calibration=calibration))[0]
        for wanted in (ScoreOptions(), CLAIMS)
    )
    expected = 1 / (1 + math.exp(-0.1 * claimed["claims"][0]["signals"]["reask"]))
    assert [plain["risk"], claimed["risk"]] == pytest.approx([expected] * 2, abs=1e-4)


def test_a_value_that_is_no_claim_still_has_a_doubt(loaded, say):
    say('["x", 25]')
    (found,) = scores_of(run(loaded, [20], wanted=[ScoreOptions(fields=True, tokens=True)])).values()
    assert "claims" not in found and found["fields"]["[1]"].keys() > {"text", "vauq", "entropy", "image_information"}
    assert found["fields"]["[1]"]["doubt"] == pytest.approx(1 - math.exp(sum(found["token_logprob"][6:8])))


@pytest.mark.parametrize(
    ("text", "content", "word", "expected"),
    [
        ("the dog", " \n the dog\n", "dog", (7, 10)),
        ("<think>the dog</think>the dog", "the dogthe dog", "the dog", (7, 14)),
        ("<think>a dog, or a cat</think>a dog", "\n\na dog", "dog", (4, 7)),
        ("a caf\xe9 and a cup", "a cafe\u0301 and a cup", "caf\xe9", (2, 7)),
        ("a caf\xe9 and a cup", "a cafe\u0301 and a cup", "cup", (14, 17)),
        ('Hi.<call>{"name": "n", "arguments": {"a": "two"}}</call>', 'Hi.{"a": "two"}', "two", (10, 13)),
        ('<tool_call>{"name": "note", "arguments": {"n": "tea"}}</tool_call>', '{"n": "tea"}', "tea", (7, 10)),
        ("a cat", "a cup, a cat", "cat", (9, 12)),
    ],
)
def test_claims_follow_a_text_that_differs_from_the_tokens(text, content, word, expected):
    start = text.rindex(word)
    claim = uq.Claim(word, start, start + len(word), 0.5, True, "object", word, {}, [], [])
    answer = uq.Answer([], 0, 0, 0, 0, [], [], [], [], [], [], None, CACHED, text=text, claims=[claim])
    (moved,) = claims.in_content(answer, content).claims
    assert (moved.start, moved.stop, moved.text) == (*expected, content[slice(*expected)])
