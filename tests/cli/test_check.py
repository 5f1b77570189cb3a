"""`check`, the second look and `fit --no-labels`, on a tiny model."""

import csv
import json
from pathlib import Path

import pytest

import uqkernels as uq
from tests.scoring.claims.test_signals import stock_odds
from tests.support import tiny
from uqkernels.cli import main
from uqkernels.evaluation.analysis import unlabelled_fitting
from uqkernels.files.images import drawn_shapes
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.scoring import foreign, second_look
from uqkernels.scoring.claims import questions
from uqkernels.scoring.claims.doubt import DEFAULT, OBJECT, OBJECT_WITHOUT_LENS

TEXTS = ["A red cat naps by a <script> dog.", "Two owls, and no fox."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def vlm(folder):
    return uq.load(folder, device="cpu")


@pytest.fixture
def command(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drawn_shapes().save("a.png")
    drawn_shapes().rotate(90).save("b.png")

    def run(*arguments, model=True):
        code = main([*map(str, arguments), *(["--model", str(folder), "--device", "cpu"] if model else [])])
        return code, *capsys.readouterr()

    return run


def write_table(rows):
    with open("table.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["File_Name", "Caption"], *rows])


def test_one_text_is_checked_alike_everywhere(command, vlm):
    answer = vlm.check("a.png", "A red bus")
    assert [claim.kind for claim in answer.claims] == ["attribute", "object"]
    printed = json.loads(command("check", "a.png", "A red bus", "--json", "--html", "page.html")[1])
    assert printed["doubt"] == pytest.approx(answer.doubt, abs=1e-4) and printed["cleaned"] == answer.cleaned
    assert 'Not checked: "naps"' in command("check", "a.png", "A cat naps.")[1]
    assert 'Not checked: "naps on a sofa"' in command("check", "a.png", "A cat naps on a sofa.")[1]


def test_somebody_elses_json_is_unchecked(vlm):
    answer = vlm.check(drawn_shapes(), '{"animal": "red cat", "count": 2}')
    said = " ".join(answer.text[start:stop] for start, stop in answer.unchecked)
    assert not answer.claims and "red cat" in said and "2" in said


@pytest.mark.parametrize(
    ("text", "claims", "unchecked"),
    [
        ("Two cats, aged 12, in 2019.", ["cats"], ["Two", "aged 12, in 2019"]),
        ('A two story house called "Rosebud".', ["story house"], ["two", "called", "Rosebud"]),
        ("Un chat violet mange une pizza.", [], ["chat violet mange", "pizza"]),
    ],
)
def test_what_an_image_cannot_bear_out_is_unchecked(vlm, text, claims, unchecked):
    answer = vlm.check(drawn_shapes(), text)
    assert [claim.text for claim in answer.claims] == claims
    assert [text[start:stop] for start, stop in answer.unchecked] == unchecked


def test_a_value_is_a_claim_where_a_question_asks_for_it(vlm):
    text = "The year on the sign is 2019."
    for question, expected in (("What year is on the sign?", True), ("Describe this image.", False)):
        kinds = [claim.kind for claim in vlm.ask(drawn_shapes(), question, answer=text).claims]
        assert ("number" in kinds) == expected


def test_describe_is_the_function_with_the_models_own_prompt(vlm):
    inputs = vlm.inputs(drawn_shapes(), "Describe this image in detail.")
    (expected,) = uq.describe(vlm.model, inputs, tokenizer=vlm.processor, max_new_tokens=6)
    assert vlm.describe(drawn_shapes(), max_new_tokens=6).token_ids == expected.token_ids


def test_half_an_emoji_fails_only_its_own_row(command, tmp_path):
    rows = [{"image": "a.png", "text": text} for text in ("A cat \ud83d", "A dog.")]
    (tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, out, _ = command("check", "table.jsonl", "--out", "out.jsonl", "--json")
    assert (code, json.loads(out)["texts"], json.loads(out)["failed"]) == (0, 1, 1)


def test_a_table_resumes_and_follows_its_edits(command, vlm, tmp_path, monkeypatch):
    checked, check = [], foreign.Checker.check
    monkeypatch.setattr(foreign.Checker, "check", lambda *args: checked.extend(args[2]) or check(*args))
    write_table([["a.png", TEXTS[0]], ["a.png", TEXTS[1]], ["gone.png", "A cat."], ["b.png", ""]])
    code, out, _ = command("check", "table.csv", "--out", "out.jsonl", "--html", "report.html", "--json")
    assert (code, json.loads(out)["texts"], json.loads(out)["failed"]) == (0, 2, 2)
    assert "<script>" not in (tmp_path / "report.html").read_text()

    write_table([["b.png", TEXTS[1]], ["a.png", TEXTS[1]], ["a.png", TEXTS[0]]])
    checked.clear()
    assert "of 3 texts" in command("check", "table.csv", "--out", "out.jsonl", "--html", "report.html")[1]
    assert checked == [TEXTS[1]]
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(row["id"], row["image"]) for row in rows] == [(0, "b.png"), (1, "a.png"), (2, "a.png")]
    for row in rows:
        assert row["doubt"] == pytest.approx(vlm.check(row["image"], row["text"]).doubt, abs=1e-4)
    assert "was made with second_look" in command("check", "table.csv", "--out", "out.jsonl", "--second-look")[2]


def test_cocos_captions_are_a_table(command, tmp_path):
    coco = {"images": [{"id": 7, "file_name": "a.png"}], "annotations": [{"image_id": 7, "caption": x} for x in TEXTS]}
    (tmp_path / "captions.json").write_text(json.dumps(coco))
    assert json.loads(command("check", "captions.json", "--out", "out.jsonl", "--json")[1])["texts"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png"], "the text is missing"),
        (["a.png", "A", "purple", "cat"], "put the text in quotes"),
        (["table.csv"], "a table and --out"),
        (["a.png", " "], "the text is empty"),
        (["table.csv", "--out", "table.csv"], "ends in .jsonl"),
        (["table.csv", "--out", "a.png"], "is not a result of"),
        (["table.csv", "--out", "x.jsonl", "--column", "text=alt"], "it has no 'alt'"),
        (["table.csv", "--out", "x.jsonl", "--html", "b.png"], "would overwrite"),
    ],
)
def test_refusals(command, arguments, message):
    write_table([["a.png", TEXTS[0]]])
    code, _, error = command("check", *arguments)
    assert code == 2 and message in error


def test_a_second_look_asks_about_the_enlarged_place_that_a_claim_points_to(vlm, monkeypatch):
    photo, loaded = drawn_shapes(), LoadedModel(vlm.model, vlm.processor)
    answer = vlm.check(photo, "A cat and a dog.")
    corner = [float(index == 15) for index in range(16)]
    claims = [
        uq.Claim(**vars(x) | {"doubt": y, "image_attention": corner})
        for x, y in zip(answer.claims, (0.5, 0.01), strict=True)
    ]
    cat, dog = second_look.look_again(loaded, [photo], uq.Answer(**vars(answer) | {"claims": claims})).claims
    assert dog == claims[1]

    x, y = photo.width / 2, photo.height / 2
    crop = photo.resize(photo.size, box=(x, y, photo.width, photo.height))
    monkeypatch.setattr("tests.scoring.claims.test_signals.drawn_shapes", lambda: crop)
    assert cat.signals["second_look"] == pytest.approx(
        stock_odds(vlm.processor, questions.check("cat"), True), abs=1e-3
    )
    seen, unseen = (
        DEFAULT.judge(uq.Claim(**vars(cat) | {"signals": cat.signals | {"second_look": x}})) for x in (5, -9)
    )
    assert seen.doubt < answer.claims[0].doubt < unseen.doubt


@pytest.mark.parametrize("rule", [OBJECT, OBJECT_WITHOUT_LENS], ids=["transformers", "vllm"])
def test_fitting_without_labels_undoes_a_change_of_scale_and_spares_a_surer_model(rule):
    default = {name: unlabelled_fitting.DEFAULT_ANCHORS[name] for name in rule.weights}
    signals = {name: x.usual - x.fall / 2 for name, x in default.items()}
    moved = {name: unlabelled_fitting.Anchors(2 * x.usual - 3, 2 * x.fall) for name, x in default.items()}
    doubt = unlabelled_fitting.rescaled(moved).doubt({name: 2 * x - 3 for name, x in signals.items()})
    assert doubt == pytest.approx(rule.doubt(signals))
    surer = unlabelled_fitting.rescaled({name: x._replace(fall=2 * x.fall) for name, x in default.items()})
    low = {name: x.usual - x.fall for name, x in default.items()}
    assert surer.doubt(low) < rule.doubt(low)
    with pytest.raises(uq.InputError, match="no lower on another photo"):
        unlabelled_fitting.rescaled({name: x._replace(fall=0.0) for name, x in default.items()})


@pytest.mark.parametrize("rule", [OBJECT, OBJECT_WITHOUT_LENS], ids=["transformers", "vllm"])
def test_anchors_are_each_signals_median_and_its_mean_fall(rule):
    def claims(*values):
        signals = (dict.fromkeys(rule.weights, x) for x in values)
        return [{"kind": "object", "name": str(i), "tokens": [i], "signals": own} for i, own in enumerate(signals)]

    assert unlabelled_fitting.anchors([(claims(1, 2, 9), claims(0, 0, 3))]) == dict.fromkeys(rule.weights, (2, 3))


def test_fitting_without_labels_scores_each_description_on_the_other_photo(command, vlm, monkeypatch):
    monkeypatch.setattr("uqkernels.scoring.claiming.is_foreign", lambda *_: False)
    rows = [{"image": name, "question": "Say.", "answer": "A cat and a dog nap."} for name in ("a.png", "b.png")]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert command("run", "data.jsonl", "--out", "run.jsonl", "--claims")[0] == 0
    assert "it takes 100 objects" in command("fit", "run.jsonl", "--no-labels", model=False)[2]

    pairs, default = [], unlabelled_fitting.DEFAULT_ANCHORS
    monkeypatch.setattr(unlabelled_fitting, "FEWEST_PHOTOS", 2)
    monkeypatch.setattr(unlabelled_fitting, "FEWEST_OBJECTS", 4)
    monkeypatch.setattr(unlabelled_fitting, "anchors", lambda both: pairs.extend(both) or default)
    assert command("fit", "run.jsonl", "--no-labels", "--device", "cpu", model=False)[0] == 0
    (a, a_on_b), (b, b_on_a) = ([claims[1]["signals"] for claims in pair] for pair in pairs)
    assert a_on_b == pytest.approx(b, abs=1e-4) and b_on_a == pytest.approx(a, abs=1e-4) and a != b
    checked = json.loads(command("check", "a.png", "A cat.", "--calibration", "calibration.json", "--json")[1])
    assert checked["doubt"] == pytest.approx(vlm.check("a.png", "A cat.").doubt, abs=1e-4)
    drawn_shapes().rotate(180).save("a.png")
    assert "has changed" in command("fit", "run.jsonl", "--no-labels", model=False)[2]


def test_a_second_look_is_the_same_wherever_it_is_asked_for(command, vlm, monkeypatch):
    monkeypatch.setitem(second_look._BORDERLINE, "field", (0, 1))
    text, options = '{"sum": "9"}', {"processor": vlm.processor, "second_look": True}
    (asked,) = vlm.ask("a.png", "Read.", answer=text, second_look=True).claims
    inputs, ids = vlm.inputs("a.png", "Read."), [LoadedModel(vlm.model, vlm.processor).answer_ids("Read.", text)]
    (scored,) = uq.score(vlm.model, inputs, ids, images=["a.png"], **options)[0].claims
    (printed,) = json.loads(command("ask", "a.png", "Read.", "--answer", text, "--second-look", "--json")[1])["claims"]
    Path("data.jsonl").write_text(json.dumps({"image": "a.png", "question": "Read.", "answer": text}))
    assert command("run", "data.jsonl", "--out", "run.jsonl", "--second-look")[0] == 0
    row = json.loads(Path("run.jsonl").read_text())
    odds = [own["second_look"] for own in (scored.signals, printed["signals"], row["claims"][0]["signals"])]
    assert odds == pytest.approx([asked.signals["second_look"]] * 3, abs=1e-4)
    assert row["scores"]["doubt"] == pytest.approx(asked.doubt, abs=1e-4)
    with pytest.raises(uq.InputError, match="needs processor=, and images="):
        uq.generate(vlm.model, inputs, **options)
