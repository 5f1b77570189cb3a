"""`run`, `eval` and `fit` by claim and by field, and re-asking."""

import json
import math

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import uqkernels as uq
from tests.evaluation.conftest import photo, questions, write_lines
from tests.evaluation.test_fit import coarser_search, made_up  # noqa: F401
from uqkernels.evaluation.analysis import cut_offs
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import load
from uqkernels.scoring.calibration import SETTINGS
from uqkernels.scoring.claims.doubt import DEFAULT

TRUE = {"shop": "ABC", "sum.all": "9.50", "day": "09-01-2019", "note": None, "lost": "x"}
SAID = '{"shop": "abd", "sum.all": "$9.5", "day": "2019-01-09", "note": ""}'
DESCRIPTION = "A cat sits by a dog and a lamp. The cat is on 2 mats."


@pytest.fixture
def receipt(tmp_path):
    photo(0).save(tmp_path / "0.png")
    return {"image": "0.png", "fields": TRUE, "answer": SAID}


def scored(folder, row, **options):
    loaded = load(folder)
    inputs = loaded.prompts([[photo(0)]], [row["question"]])
    return uq.score(loaded.model, inputs, [row["token_ids"]], processor=loaded.processor, **options)[0]


@pytest.mark.smoke
def test_fields_are_labelled_by_value_and_equal_the_api(run, receipt, tmp_path, model_folder, command):
    (row,) = run([receipt])
    assert {name: (own["text"], own["correct"]) for name, own in row["fields"].items()} == {
        "shop": ("abd", False),
        "sum.all": ("$9.5", True),
        "day": ("2019-01-09", None),
        "note": ("", None),
        "lost": (None, False),
    }
    assert row["correct"] is False and row["scores"]["doubt"] == 1 and "claims" not in row
    assert row["question"] == uq.fields_question(list(TRUE))
    answer = scored(model_folder, row, claims=True)
    total, claim = row["fields"]["sum.all"], answer.fields["sum.all"]
    start = 1 + SAID.index("$9.5")  # a token is a character, and the reply opens with a space
    assert total["logprob"] == pytest.approx(sum(answer.token_logprob[start : start + 4]), abs=1e-4)
    assert total["signals"] == pytest.approx(claim.signals, abs=1e-3) and total["doubt"] == pytest.approx(claim.doubt)

    again = ("run", tmp_path / "data.jsonl", "--out", tmp_path / "out.jsonl", "--model", model_folder)
    assert "1 dates have no label" in command(*again, "--max-new-tokens", 3)
    assert "date_order" in run([receipt], "--date-order", "dmy", status=2)
    assert run([receipt], "--date-order", "dmy", out="other.jsonl")[0]["fields"]["day"]["correct"] is True
    assert "other data" in run([receipt | {"fields": TRUE | {"owner": "ABD"}}], status=2)


def test_only_the_items_with_fields_are_held_to_json(run, tmp_path):
    (plain,) = questions(tmp_path, 1)
    asked, free = run([{"image": "0.png", "fields": ["a"]}, plain], "--max-new-tokens", 12)
    assert asked["answer"].startswith('{"a": "') and asked["correct"] is None and list(asked["fields"]) == ["a"]
    assert free["token_ids"] == run([plain], "--max-new-tokens", 12, out="plain.jsonl")[0]["token_ids"]
    assert "fields" not in free and "doubt" not in free["scores"]


def test_the_fields_column(tmp_path):
    def items(name, content):
        (tmp_path / name).write_text(content)
        return list(DataSet(str(tmp_path / name)))

    (item,) = items("a.csv", 'Image;Fields\n0.png;"{""Total"": 9.50, ""VAT"": """"}"\n')
    assert item.fields == {"Total": "9.5", "VAT": ""} and not item.columns
    rows = [{"fields": "physics", "question": "Why?"}, *({"fields": x} for x in ({"a": {}}, {}, "{a", 3, [["a"]]))]
    other, *bad = items("a.jsonl", "".join(json.dumps({"image": "0.png"} | row) + "\n" for row in rows))
    assert not other.fields and other.columns == {"fields": "physics"}
    assert all(item.error for item in bad) and len(bad) == 5


@pytest.mark.smoke
def test_claims_are_labelled_from_the_truth(run, tmp_path, command):
    short, long, uncovered = questions(tmp_path, 3)
    data = [short | {"answer": "x"}, long | {"answer": DESCRIPTION}, uncovered]
    truth = tmp_path / "truth.json"
    truth.write_text('{"0": ["cat"]}')
    short, long, uncovered = run(data, "--truth", truth)
    assert [(own["kind"], own["correct"]) for own in short["claims"]] == [("answer", True)]
    labels = [(long["answer"][own["start"] : own["stop"]], own["correct"]) for own in long["claims"]]
    assert labels == [("cat", True), ("dog", False), ("lamp", None), ("cat", True), ("2", None), ("mats", None)]
    assert long["scores"]["doubt"] == max(own["doubt"] for own in long["claims"])
    assert "do not cover" in uncovered["error"]

    figures = json.loads(command("eval", tmp_path / "out.jsonl", "--unit", "claim", "--json"))
    assert (figures["items"], figures["left_out"]) == (3, {"unlabelled": 3, "repeated": 1, "failed": 1})
    assert "has no fields" in command("eval", tmp_path / "out.jsonl", "--unit", "field", status=2)
    truth.write_text('{"0": ["cat", "dog"]}')
    assert "truth" in run(data, "--truth", truth, status=2)


def made_up_fields(count, settings=None):
    """A field is wrong by `surprise` and `lens`, and more often if it is "shop". The other signals are noise."""
    random, rows = np.random.default_rng(0), []
    settings = dict.fromkeys(SETTINGS) | {"grid": [["exact", 1, 3, 0.5]], "alpha": 1.0} | (settings or {})
    for number in range(count):
        fields = {}
        for name, offset in (("shop", 1), ("sum.all", -3)):
            signals = dict(zip(("surprise", "lens", "logprob", "entropy"), random.normal(size=4), strict=True))
            risk = special.expit(3 * signals["surprise"] - 2 * signals["lens"] + offset)
            doubt = special.expit(signals["surprise"])
            fields[name] = {"text": "<i>", "correct": bool(random.random() > risk), "doubt": doubt, "signals": signals}
        rows.append({"id": number, "scores": {}, "images": [str(number)], "settings": settings, "fields": fields})
    return rows


def test_eval_by_field_gives_scikit_learns_auroc_and_counted_cut_offs(command, tmp_path):
    rows = made_up_fields(60)
    path, fields = write_lines(tmp_path / "rows.jsonl", rows), [x for row in rows for x in row["fields"].values()]
    wrong, doubt = np.array([not x["correct"] for x in fields]), np.array([x["doubt"] for x in fields])
    options = ("--unit", "field", "--by", "field", "--max-error", "20%", "--report", tmp_path / "page.html")
    figures = json.loads(command("eval", path, *options, "--json"))
    gain = roc_auc_score(wrong, doubt) - roc_auc_score(wrong, [-x["signals"]["logprob"] for x in fields])
    assert figures["methods"]["doubt"]["versus_logprob"] == pytest.approx(gain)
    assert list(figures["parts"]) == ["shop", "sum.all"]
    suggested = figures["cut_offs"]["suggested"]
    for row in [*figures["cut_offs"]["rows"], suggested]:
        kept = doubt <= row["cut_off"]
        expected = (kept.mean(), wrong[kept].mean(), 1 - kept[wrong].mean())
        assert (row["kept"], row["wrong"], row["caught"]) == pytest.approx(expected)
    assert suggested["cut_off"] == max(x for x in doubt if wrong[doubt <= x].mean() <= 0.2)
    assert f"{suggested['kept']:.1%}" in command("eval", path, *options)
    page = (tmp_path / "page.html").read_text()
    assert f"{suggested['kept']:.1%}" in page and "&lt;i&gt;" in page and "<i>" not in page
    assert "no score 'x'" in command("eval", path, "--unit", "field", "--score", "x", status=2)
    rows[0]["fields"]["shop"]["signals"] = None
    assert "not as" in command("eval", write_lines(path, rows), "--unit", "field", status=2)


def test_a_cut_offs_interval_allows_for_no_mistake_seen_and_for_mistakes_that_come_together():
    none_seen = cut_offs.at(1, np.zeros(20, dtype=bool), np.zeros(20), np.arange(20))
    assert none_seen["wrong_interval"] == pytest.approx([0, 1 - 0.025 ** (1 / 20)])
    together = cut_offs.at(1, np.arange(200) < 60, np.zeros(200), np.arange(200) // 20)
    assert together["wrong_interval"][1] > stats.binomtest(60, 200).proportion_ci().high + 0.1


@pytest.mark.smoke
def test_a_fit_by_field_finds_what_was_planted_and_run_and_the_api_apply_it(
    command, run, receipt, tmp_path, model_folder
):
    settings = {"model": model_folder, **describe_model(load(model_folder).model)}
    path, out = write_lines(tmp_path / "rows.jsonl", made_up_fields(400, settings)), tmp_path / "fitted.json"
    assert "Threshold: show the fields" in command("fit", path, "--unit", "field", "--out", out)
    calibration = uq.Calibration.load(out)
    rule, measured = calibration.rules["field"], calibration.measured
    planted = {"surprise": 3, "lens": -2, "logprob": 0, "entropy": 0}
    assert rule.weights == pytest.approx(planted, abs=0.6)
    assert {name: rule.bias + x for name, x in rule.offsets.items()} == pytest.approx(
        {"shop": 1, "sum.all": -3}, abs=0.6
    )
    assert measured["out_of_fold"]["fitted"]["auroc"] > measured["out_of_fold"]["doubt"]["auroc"] + 0.05
    assert json.loads(out.read_text())["version"] == 2  # which the first release refuses

    (row,) = run([receipt], "--calibration", out)
    answer = scored(model_folder, row, calibration=out)
    assert answer.risk is None and "risk" not in row
    assert answer.doubt_weights == row["doubt_weights"] and answer.doubt_weights.startswith("calibration")
    for claim, entry in zip(answer.claims, row["fields"].values(), strict=False):
        odds = rule.bias + rule.offsets.get(claim.name, 0) + sum(w * claim.signals[x] for x, w in rule.weights.items())
        assert claim.doubt == pytest.approx(special.expit(odds), abs=1e-9) == pytest.approx(entry["doubt"], abs=1e-4)
    ask = ("ask", tmp_path / "0.png", "--fields", *TRUE, "--answer", SAID, "--calibration", out, "--json")
    asked = json.loads(command(*ask))
    assert asked["fields"]["shop"]["doubt"] == pytest.approx(answer.fields["shop"].doubt, abs=1e-4)
    judge = calibration.doubt_weights(DEFAULT).judge
    for step, doubtful in ((-0.01, False), (0.01, True)):
        needed = (special.logit(measured["cut_off"]) + step - rule.bias) / rule.weights["surprise"]
        signals = dict.fromkeys(planted, 0.0) | {"surprise": needed}
        assert judge(uq.Claim("x", 0, 1, math.nan, False, "field", "new", signals, [], [])).doubtful is doubtful
    with pytest.raises(uq.InputError, match="needs processor="):
        uq.generate(load(model_folder).model, {}, calibration=out)

    content = json.loads(out.read_text())
    for rules in ({}, [], {"field": {"bias": 0}}, {"x": content["rules"]["field"]}):
        out.write_text(json.dumps(content | {"rules": rules}))
        with pytest.raises(uq.InputError, match="damaged"):
            uq.Calibration.load(out)


def test_a_cut_off_that_cannot_be_proven_is_suggested(command, tmp_path):
    path, out = write_lines(tmp_path / "rows.jsonl", made_up_fields(40)), tmp_path / "fitted.json"
    printed = command("fit", path, "--unit", "field", "--out", out)
    calibration = uq.Calibration.load(out)
    assert "cannot support a threshold" in printed and "no guarantee" in printed
    assert calibration.rules["field"].threshold == pytest.approx(calibration.measured["suggested"]["cut_off"], abs=1e-5)
    assert "too few items" in command("fit", write_lines(path, made_up_fields(20)), "--unit", "field", status=2)


def test_reask_equals_the_claims_signal_and_a_fit_uses_it(run, command, tmp_path, model_folder):
    data = [own | {"question": "What is it?"} for own in questions(tmp_path, 2)]
    data = [data[0] | {"answer": "a cat"}, data[1] | {"answer": DESCRIPTION}]
    short, long = run(data, "--methods", "reask", "--claims")
    assert short["scores"]["reask"] == pytest.approx(short["claims"][0]["signals"]["reask"], abs=1e-3)
    assert long["scores"]["reask"] is None

    rows, noise = made_up(200, "image"), np.random.default_rng(1).normal(size=200)
    for row, own in zip(rows, noise, strict=True):
        row["scores"]["reask"] = 40 * (own - 3 * row["correct"])
    rows[0]["settings"] |= {"model": model_folder, **describe_model(load(model_folder).model)}  # which all rows share
    out = tmp_path / "fitted.json"
    assert "re-asking" in command("fit", write_lines(tmp_path / "rows.jsonl", rows), "--out", out, "--no-probe")
    calibration = uq.Calibration.load(out)
    assert calibration.reask and calibration.measured["out_of_fold"]["risk"]["auroc"] > 0.9
    (again,) = run(data[:1], "--calibration", out, out="again.jsonl")
    odds = calibration.bias + np.dot(calibration.weights, [again["scores"]["vauq"], short["scores"]["reask"], 0])
    with_claims = scored(model_folder, again, calibration=out, claims=True)
    assert special.logit([again["risk"], with_claims.risk]) == pytest.approx([odds, odds], abs=1e-3)
