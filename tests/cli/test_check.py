"""`check`, the second look and `fit --no-labels`, on a tiny model."""

import csv
import json
import random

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
from uqkernels.scoring.claims.doubt import DEFAULT, DoubtWeights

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


def test_somebody_elses_json_is_unchecked(vlm):
    answer = vlm.check(drawn_shapes(), '{"animal": "red cat", "count": 2}')
    said = " ".join(answer.text[start:stop] for start, stop in answer.unchecked)
    assert not answer.claims and "red cat" in said and "2" in said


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


def test_fitting_without_labels_undoes_a_change_of_scale(command, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"image": "a.png", "question": "Say."}))
    assert command("run", "data.jsonl", "--out", "run.jsonl", "--claims", "--max-new-tokens", "2")[0] == 0
    assert "it takes 100 objects" in command("fit", "run.jsonl", "--no-labels", model=False)[2]
    row, chance, names = (
        json.loads((tmp_path / "run.jsonl").read_text()),
        random.Random(0),
        DEFAULT.rules["object"][4].weights,
    )
    objects = [{name: chance.gauss() for name in names} for _ in range(200)]
    doubts = []
    for scale, shift in ((1, 0), (7, -3)):
        moved = [{name: scale * x + shift for name, x in own.items()} for own in objects]
        claims = [{"kind": "object", "name": str(index), "signals": own} for index, own in enumerate(moved)]
        rows = (row | {"images": [str(first)], "claims": claims[first::20]} for first in range(20))
        (tmp_path / "many.jsonl").write_text("".join(json.dumps(own) + "\n" for own in rows))
        assert command("fit", "many.jsonl", "--no-labels", model=False)[0] == 0
        weights = uq.Calibration.load("calibration.json").doubt_weights(DEFAULT)
        judged = [weights.judge(uq.Claim("", 0, 0, 0, False, "object", "", own, [], [])) for own in moved]
        doubts.append([claim.doubt for claim in judged])
    assert doubts[0] == pytest.approx(doubts[1], abs=1e-6)
    assert sum(claim.doubtful for claim in judged) == pytest.approx(200 * unlabelled_fitting.DOUBTFUL, abs=1)
    given = uq.Claim("", 0, 0, 0, False, "object", "", moved[0] | {"given": 1.0}, [], [])
    assert weights.judge(given) == DoubtWeights.judge(DEFAULT, given)
    assert json.loads(command("check", "a.png", "A cat.", "--calibration", "calibration.json", "--json")[1])["claims"]


def test_a_second_look_is_the_same_wherever_it_is_asked_for(command, vlm, monkeypatch):
    monkeypatch.setitem(second_look._BORDERLINE, "field", (0, 1))
    text, options = '{"sum": "9"}', {"processor": vlm.processor, "second_look": True}
    (asked,) = vlm.ask("a.png", "Read.", answer=text, second_look=True).claims
    inputs, ids = vlm.inputs("a.png", "Read."), [LoadedModel(vlm.model, vlm.processor).answer_ids("Read.", text)]
    (scored,) = uq.score(vlm.model, inputs, ids, images=["a.png"], **options)[0].claims
    (printed,) = json.loads(command("ask", "a.png", "Read.", "--answer", text, "--second-look", "--json")[1])["claims"]
    odds = [own["second_look"] for own in (scored.signals, printed["signals"])]
    assert odds == pytest.approx([asked.signals["second_look"]] * 2, abs=1e-4)
    with pytest.raises(uq.InputError, match="needs processor=, and images="):
        uq.generate(vlm.model, inputs, **options)
