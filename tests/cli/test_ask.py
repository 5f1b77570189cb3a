import itertools
import json
import re
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.support import tiny
from uqkernels.cli import _answer_report, main
from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.ops import _extension
from uqkernels.scoring.claims.doubt import DoubtWeights
from uqkernels.scoring.fields.constraint import JsonConstraint

pytestmark = pytest.mark.smoke
PHOTO = str(Path(__file__).parents[2] / "examples" / "photos" / "chelsea.png")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("model"))


@pytest.fixture
def ask(folder, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["ask", "--model", folder, "--max-new-tokens", "6", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_json_is_what_the_api_gives(ask, folder):
    status, out, _ = ask(PHOTO, PHOTO, "What?", "--json", "--layers", "0:2", "--replay", "cached", "--system", "Hi")
    loaded, config = load(folder, system="Hi"), uq.VAUQConfig(range(2), replay="cached")
    inputs = loaded.prompts([[read_image(PHOTO)] * 2], ["What?"])
    (answer,) = uq.generate(loaded.model, inputs, config, processor=loaded.processor, claims=True, max_new_tokens=6)
    printed = json.loads(out)
    assert status == 0
    assert printed.items() >= answer.to_json().items()
    assert printed["claims"] and printed["doubt"] == answer.doubt and "fields" not in printed
    assert printed["answer"] == loaded.tokenizer.decode(answer.token_ids, skip_special_tokens=True).strip()


def test_given_answer_ends_with_the_end_token(ask):
    printed = json.loads(ask(PHOTO, "What?", "--answer", "A cat", "--json")[1])
    assert (printed["answer"], printed["token_ids"][-1], printed["truncated"]) == ("A cat", tiny.END, None)


def test_report_and_heat_map(ask, tmp_path):
    status, out, _ = ask(PHOTO, "What?", "--heatmap", tmp_path / "map.png")
    assert status == 0
    assert re.search(r"^\[\S+\]\n.*cut off.*Doubt.*VAUQ.*entropy.*image information.*of generation", out, re.DOTALL)
    assert Image.open(tmp_path / "map.png").width > 1024


DESCRIPTION = 'A cat sees 2 owls by a sign that says "GO". The owls sleep.'


@pytest.fixture
def doubting_owls(monkeypatch):
    def judge(self, claim):
        return replace(claim, doubt=0.9 if claim.name == "owl" else 0.1, doubtful=claim.name == "owl")

    monkeypatch.setattr(DoubtWeights, "judge", judge)


def test_only_doubtful_claims_are_marked(ask, doubting_owls):
    out = ask(PHOTO, "--answer", DESCRIPTION, "What?")[1]  # a question may follow an option
    assert out.splitlines()[0] == DESCRIPTION.replace("owls", "[owls]")
    assert re.search(r'2 of 6\n +owls +0.90\nNot checked: "sees", "sleep"\n\nWithout .*:\n', out)
    assert "statements:\nThere is a cat and a sign.\n" in out
    assert re.search(r"\n\nDoubt +0.90 +from 0 to 1.*weights +default", out, re.DOTALL)


def test_offsets_index_the_answer(ask):
    printed = json.loads(ask(PHOTO, "What?", "--answer", DESCRIPTION, "--json")[1])
    cut = [printed["answer"][claim["start"] : claim["stop"]] for claim in printed["claims"]]
    assert cut == ["cat", "2", "owls", "sign", "GO", "owls"]


def test_heat_map_of_one_claim_and_the_page(ask, folder, tmp_path):
    files = ("--heatmap", tmp_path / "map.png", "--html", tmp_path / "page.html")
    assert ask(PHOTO, "What?", "--answer", DESCRIPTION, *files, "--claim", "Owls")[0] == 0
    loaded = load(folder)
    inputs, ids = loaded.prompts([[read_image(PHOTO)]], ["What?"]), loaded.answer_ids("What?", DESCRIPTION)
    (answer,) = uq.score(loaded.model, inputs, [ids], processor=loaded.processor, claims=True)
    expected = uq.heatmap(loaded.model, loaded.processor, PHOTO, answer.claims[2])
    assert Image.open(tmp_path / "map.png").tobytes() == expected.tobytes()
    page = uq.show(loaded.model, loaded.processor, PHOTO, answer, question="What?").html()
    assert (tmp_path / "page.html").read_text() == page


def test_a_claim_that_is_not_there_does_not_lose_the_answer(ask, tmp_path):
    status, out, err = ask(PHOTO, "What?", "--answer", DESCRIPTION, "--heatmap", tmp_path / "a.png", "--claim", "dog")
    assert status == 2 and "VAUQ" in out and "it has cat, 2, owls, sign, GO" in err


def say(monkeypatch, text):
    """Makes the model prefer `text`, within what the JSON's constraint allows."""
    ids, constrain, steps = tiny.tokenizer()(text).input_ids, JsonConstraint.__call__, itertools.count()

    def prefer(self, input_ids, scores):
        step = next(steps)
        scores = scores.index_fill(1, torch.tensor([ids[step] if step < len(ids) else tiny.END]), 1e4)
        return constrain(self, input_ids, scores)

    monkeypatch.setattr(JsonConstraint, "__call__", prefer)


@pytest.mark.parametrize(("limit", "names"), [([], ["shop", "total"]), (["--max-new-tokens", "128"], ["shop"])])
def test_fields_get_room_and_survive_a_cut_off(folder, capsys, monkeypatch, limit, names):
    values = {"shop": string.ascii_letters, "total": string.ascii_letters[::-1] + "9.50"}
    say(monkeypatch, json.dumps(values))
    assert main(["ask", PHOTO, PHOTO, "--model", folder, "--fields", *values, "--json", *limit]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert len(printed["image_attention"]) == 2 * 16  # the second photo is not taken for the question
    assert printed["truncated"] == bool(limit)
    assert printed["fields"] == {
        name: {"text": values[name], "doubt": claim["doubt"], "doubtful": claim["doubtful"]}
        for name, claim in zip(names, printed["claims"], strict=True)
    }


def test_schema_with_a_question_and_a_fields_heat_map(ask, monkeypatch, tmp_path):
    schema = {"properties": {"n": {"type": "array", "items": {"type": "integer"}}}, "required": ["n"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    say(monkeypatch, '{"n": [4, 17]}')
    more = ("--max-new-tokens", 20, "--heatmap", tmp_path / "map.png", "--claim", "n[1]")
    status, out, _ = ask(PHOTO, "Count.", "--schema", tmp_path / "schema.json", *more)
    assert status == 0 and re.search(r"\nn\[0\] +4 +\d\.\d\d.*\nn\[1\] +17 +\d\.\d\d", out)
    assert Image.open(tmp_path / "map.png").size == (512, 512)


@pytest.mark.parametrize(
    ("more", "expected"), [(["--fields", "a"], 77), (["--fields", "a", "--resolution", 64], 64), ([], None)]
)
def test_documents_get_their_own_resolution(ask, monkeypatch, more, expected):
    seen, fit = [], LoadedModel.fit
    monkeypatch.setattr("uqkernels.cli.ask.document_resolution", lambda processor: 77)
    monkeypatch.setattr(LoadedModel, "fit", lambda self, image: seen.append(self.resolution) or fit(self, image))
    assert ask(PHOTO, "What?", *more)[0] == 0 and seen[0] == expected


@pytest.mark.parametrize("kind", ["object", "field"])
def test_control_characters_do_not_reach_the_terminal(folder, capsys, kind):
    loaded, text = load(folder), "a\x1b[2Jb\x9b\r"
    (answer,) = uq.score(loaded.model, loaded.prompts([[]], ["What?"]), [[5, 6]])
    claim = uq.Claim(text, 0, len(text), 0.9, True, kind, text, {}, [0], [])
    _answer_report.show(replace(answer, text=text, claims=[claim], doubt=0.9, doubt_weights=text), {"scoring": 1.0})
    out = capsys.readouterr().out
    assert out.count(r"a\x1b[2Jb\x9b\r") >= 3 and not set(out) & set("\x1b\x9b\r")


def test_markup_in_an_answer_stays_text(ask):
    assert "[[bold]]" in ask(PHOTO, "What?", "--answer", "[bold]")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.png", "What?"], "no image at missing.png"),
        ([__file__, "What?"], "not an image"),
        ([PHOTO, " "], "question is empty"),
        ([PHOTO, PHOTO], "question is missing"),
        ([PHOTO], "required"),
        ([PHOTO, "An <image>?"], "control token"),
        ([PHOTO, "What?", "--answer", ""], "answer is empty"),
        ([PHOTO, "What?", "--model", "not a model"], "cannot load a model"),
        ([PHOTO, "What?", "--layers", "2:9"], "beyond this model's 4 layers"),
        ([PHOTO, "What?", "--layers", "3:1"], "START:STOP"),
        ([PHOTO, "What?", "--mask-ratio", "60"], "between 0 and 1"),
        ([PHOTO, "What?", "--device", "abacus"], "device abacus"),
        ([PHOTO, "What?", "--dtype", "int3"], "none of auto, float32"),
        ([PHOTO, "What?", "--heatmap", "map.txt"], "must end in"),
        ([PHOTO, "What?", "--heatmap", PHOTO], "would overwrite"),
        ([PHOTO, "What?", "--html", PHOTO], "would overwrite"),
        ([PHOTO, "What?", "--html", "page.png"], "that of an image"),
        ([PHOTO, "What?", "--html", "gone/page.html"], "no folder gone"),
        ([PHOTO, "What?", "--html", "."], "is a folder"),
        ([PHOTO, "What?", "--claim", "cat"], "give --heatmap"),
        ([PHOTO, "--fields", "a", "a"], "named twice"),
        ([PHOTO, "--fields", "a", PHOTO], "photos before --fields"),
        ([PHOTO, "--fields", "a", "--schema", "a.json"], "not allowed with"),
        ([PHOTO, "--schema", __file__], "not valid JSON"),
    ],
)
def test_a_mistake_gets_one_line(ask, arguments, cause):
    status, out, err = ask(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_dtype_may_have_vllms_name(ask):
    def entropy(*option):
        return json.loads(ask(PHOTO, "What?", "--json", *option)[1])["entropy"]

    assert entropy() == entropy("--dtype", "auto") == entropy("--dtype", "float")
    assert entropy() != entropy("--dtype", "half") == entropy("--dtype", "float16")


def test_truncated_photo(ask, tmp_path):
    (tmp_path / "half.png").write_bytes(Path(PHOTO).read_bytes()[:9000])
    status, _, err = ask(tmp_path / "half.png", "What?")
    assert status == 2
    assert "truncated" in err


def test_photos_read_as_a_viewer_shows_them(tmp_path):
    grey = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    shown, exif = Image.fromarray(grey).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    shown.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * grey, 255 - grey])).save(tmp_path / "transparent.png")
    shown.quantize().save(tmp_path / "palette.png")
    shown.convert("CMYK").save(tmp_path / "cmyk.tif")
    for path in tmp_path.iterdir():
        assert read_image(path).tobytes() == shown.tobytes(), path.name


def test_doctor(folder, capsys):
    assert main(["doctor", "--model", folder, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"]["cpu"]["available"] == (_extension.instruction_set() is not None)
    assert max(check["error"] for check in report["model"]["checks"]) < 1e-4


@pytest.mark.skipif(_extension.instruction_set() is None, reason="the C++ kernels are not built")
def test_doctor_finds_a_wrong_kernel(folder, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    right = _extension.kernels.try_token_stats
    monkeypatch.setattr(_extension.kernels, "try_token_stats", lambda logits, targets: right(logits * 1.1, targets))
    assert main(["doctor", "--model", folder]) == 1
    assert re.search(r"cpu +3 of 30 checks FAILED.*model +\d+ of 10 checks FAILED", capsys.readouterr().out, re.DOTALL)
