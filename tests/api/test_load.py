"""`uq.load` gives what the commands give."""

import json

import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import tiny
from uqkernels.cli import main
from uqkernels.scoring.calibration import fitted_settings

pytestmark = [pytest.mark.smoke, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Like most checkpoints, it is stored in bfloat16 and samples by default. The commands do neither on a CPU."""
    folder, model = tiny.save_llava(tmp_path_factory.mktemp("model")), tiny.build(dtype=torch.bfloat16)
    model.generation_config.do_sample = True
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sideways(tmp_path_factory):
    path, exif = tmp_path_factory.mktemp("photo") / "phone.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.open(PHOTO).convert("RGB").save(path, exif=exif)
    return path


def assert_as_printed(answer, capsys, *arguments):
    capsys.readouterr()
    assert main(["ask", *map(str, arguments), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert {name: printed[name] for name in answer.to_json() if name != "fields"} == {
        name: value for name, value in answer.to_json().items() if name != "fields"
    }


@pytest.mark.parametrize(
    ("options", "flags"),
    [({}, []), ({"answer": "A cat"}, ["--answer", "A cat"]), ({"fields": ["a", "b"]}, ["--fields", "a", "b"])],
)
def test_ask_is_the_command(folder, sideways, capsys, options, flags):
    vlm = uq.load(folder, system="Hi", resolution=20)
    answer = vlm.ask(sideways, "What?", max_new_tokens=12, **options)
    settings = ["--model", folder, "--system", "Hi", "--resolution", 20, "--max-new-tokens", 12]
    assert_as_printed(answer, capsys, sideways, "What?", *settings, *flags)


def test_inputs_are_the_same_from_a_path_bytes_or_pillow(folder, sideways):
    vlm = uq.load(folder)
    first, *others = (vlm.inputs(x, "What?") for x in (sideways, sideways.read_bytes(), [Image.open(sideways)]))
    assert all(first.pixel_values.equal(other.pixel_values) for other in others)
    (answer,) = uq.generate(vlm.model, first, do_sample=False, max_new_tokens=4)
    assert answer.token_ids == vlm.ask(sideways, "What?", max_new_tokens=4).token_ids


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_calibration_brings_its_settings(folder, tmp_path, capsys, quantize):
    data, results, path = (tmp_path / name for name in ("data.jsonl", "results.jsonl", "calibration.json"))
    data.write_text(json.dumps({"image": PHOTO, "question": "What?"}))
    flags = ["--system", "Hi", "--resolution", "20", "--instruction", "Be brief.", "--max-new-tokens", "4"]
    flags += ["--quantize", quantize] if quantize else []
    assert main(["run", str(data), "--out", str(results), "--model", folder, *flags]) == 0
    row = json.loads(results.read_text())
    uq.Calibration(uq.preset(tiny.build()), fitted_settings(row["settings"]), (1.0,), -1.0).save(path)

    answer = uq.load(calibration=path, template_args={}).ask(PHOTO, "What?", max_new_tokens=4)
    assert answer.vauq == pytest.approx(row["scores"]["vauq"], abs=1e-4)
    assert answer.risk == pytest.approx(torch.tensor(answer.vauq - 1).sigmoid().item())
    assert_as_printed(answer, capsys, PHOTO, "What?", "--calibration", path, "--max-new-tokens", 4)
    for conflict in ({"system": "Ho"}, {"quantize": "8bit"}, {"dtype": torch.bfloat16}):
        with pytest.raises(uq.InputError, match=f"fitted with {next(iter(conflict))}"):
            uq.load(calibration=path, **conflict)
    with pytest.raises(uq.InputError, match="other weights"):
        uq.load(tiny.save_llava(tmp_path / "other"), calibration=path)


@pytest.mark.parametrize("wrong", [{"dtype": "int8"}, {"quantize": "3bit"}, {"resolution": 0}, {"resolution": "big"}])
def test_bad_settings(folder, wrong):
    with pytest.raises(uq.InputError, match=next(iter(wrong))):
        uq.load(folder, **wrong)


@pytest.mark.parametrize(("image", "question", "cause"), [(3, "What?", "image must"), (PHOTO, None, "question must")])
def test_bad_questions(folder, image, question, cause):
    with pytest.raises(uq.InputError, match=cause):
        uq.load(folder).ask(image, question)
