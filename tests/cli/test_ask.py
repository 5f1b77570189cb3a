import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import uqkernels as uq
from tests import tiny
from uqkernels.cli import main
from uqkernels.hf.models.loading import load
from uqkernels.images import read_image
from uqkernels.ops import cpu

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
    (answer,) = uq.generate(
        loaded.model, loaded.prompts([[read_image(PHOTO)] * 2], ["What?"]), config, max_new_tokens=6
    )
    printed = json.loads(out)
    assert status == 0
    assert printed.items() >= answer.to_json().items()
    assert printed["answer"] == loaded.tokenizer.decode(answer.token_ids, skip_special_tokens=True).strip()


def test_given_answer_ends_with_the_end_token(ask):
    printed = json.loads(ask(PHOTO, "What?", "--answer", "A cat", "--json")[1])
    assert (printed["answer"], printed["token_ids"][-1], printed["truncated"]) == ("A cat", tiny.END, None)


def test_report_and_heat_map(ask, tmp_path):
    status, out, _ = ask(PHOTO, "What?", "--heatmap", tmp_path / "map.png")
    assert status == 0
    assert re.search(r"\[\w+\].*cut off.*VAUQ.*entropy.*image information.*of generation", out, re.DOTALL)
    assert Image.open(tmp_path / "map.png").width > 1024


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
        ([PHOTO, "What?", "--heatmap", "map.txt"], "must end in"),
        ([PHOTO, "What?", "--heatmap", PHOTO], "would overwrite"),
    ],
)
def test_a_mistake_gets_one_line(ask, arguments, cause):
    status, out, err = ask(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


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
    assert report["backends"]["cpu"]["available"] == (cpu.instruction_set() is not None)
    assert max(check["error"] for check in report["model"]["checks"]) < 1e-4


@pytest.mark.skipif(cpu.instruction_set() is None, reason="the C++ kernels are not built")
def test_doctor_finds_a_wrong_kernel(folder, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    right = cpu.token_stats
    monkeypatch.setattr(cpu, "token_stats", lambda logits, targets: right(logits * 1.1, targets))
    assert main(["doctor", "--model", folder]) == 1
    assert re.search(r"cpu +3 of 24 checks FAILED.*model +\d+ of 10 checks FAILED", capsys.readouterr().out, re.DOTALL)
