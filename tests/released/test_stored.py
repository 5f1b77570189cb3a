"""The second promise: files that the release wrote open whole, give the same numbers, and resume."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import CLIPVisionModel

import uqkernels as uq
from tests.released import usage
from tests.released.conftest import EXPECTED
from tests.released.usage import command, rows
from uqkernels.files.arrays import unpack

pytestmark = pytest.mark.usefixtures("stored")


def assert_close(found, expected, where=""):
    """`found` has all that the JSON value `expected` has, to float32's rounding. Objects may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_close(found[index], value, f"{where}/{index}")
    else:
        assert found == (pytest.approx(expected, rel=1e-4, abs=1e-4) if isinstance(expected, float) else expected), (
            where
        )


def tear(name, whole_lines):
    """Leave the file as a kill in the middle of the next line would. Returns the whole lines."""
    lines = Path(name).read_bytes().splitlines(keepends=True)
    Path(name).write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:40])
    return b"".join(lines[:whole_lines])


def repeatable(row):
    """Without timings, a JPEG, packed floats, and the score that depends on torch's random numbers."""
    kept = {key: value for key, value in row.items() if key not in ("seconds", "heatmap", "features")}
    if "scores" in row:
        kept["scores"] = {name: score for name, score in row["scores"].items() if name != "eigenscore"}
    return kept


def test_results_are_evaluated():
    figures = command("eval results.jsonl --report report.html")
    assert (figures["items"], figures["left_out"]) == (20, {"unlabelled": 3, "failed": 1})
    assert_close({name: method["auroc"] for name, method in figures["methods"].items()}, EXPECTED["auroc"])
    assert Path("report.html").read_text().count("data:image/jpeg") == 5


def test_results_resume():
    released = rows("results.jsonl")
    kept = tear("results.jsonl", 2)
    assert command(usage.RUN)["failed"] == 1
    assert Path("results.jsonl").read_bytes().startswith(kept)
    assert_close(rows("results.jsonl"), list(map(repeatable, released)))


def test_results_gain_methods_and_keep_all_that_they_had():
    released = [row for row in rows("results.jsonl") if "scores" in row]
    command(f"{usage.RUN} {' '.join(usage.MORE_METHODS)}")
    scored = [row for row in rows("results.jsonl") if "scores" in row]
    assert_close(scored, released)
    assert_close(
        {name: [row["scores"][name] for row in scored] for name in usage.MORE_METHODS}, EXPECTED["more methods"]
    )


def test_results_with_a_calibration_resume():
    released = rows("calibrated.jsonl")
    tear("calibrated.jsonl", 1)
    command(usage.RUN_CALIBRATED)
    assert_close(rows("calibrated.jsonl"), list(map(repeatable, released)))


def test_new_rows_have_the_features_that_fit_reads():
    """So that old and new rows of one file can be fitted together."""
    command(usage.RUN_WITH_FEATURES)
    for new, old in zip(rows("fresh.jsonl"), rows("results.jsonl")[:3], strict=True):
        assert_close(
            *({mode: [unpack(x).tolist() for x in two] for mode, two in row["features"].items()} for row in (new, old))
        )


@pytest.mark.parametrize("name", usage.CALIBRATIONS)
def test_a_calibration_gives_the_same_risks_and_is_saved_whole(name):
    assert_close(usage.risks(name), EXPECTED["risks"][name])
    uq.Calibration.load(name).save("saved.json")
    assert_close(json.loads(Path("saved.json").read_text()), json.loads(Path(name).read_text()) | {"version": 2})


@pytest.mark.parametrize(("version", "hit"), [(EXPECTED["versions"]["transformers"], True), ("5.99.0", False)])
def test_vision_features_are_found_under_the_transformers_version_that_stored_them(monkeypatch, version, hit):
    importlib.import_module("uqkernels.hf.models.features")
    # transformers replaces its own entry in `sys.modules` as it loads, so modules may hold different objects.
    holders = [vars(module) for name, module in sys.modules.items() if name.startswith("uqkernels")]
    for holder in (sys.modules, *holders):
        if "transformers" in holder:
            monkeypatch.setattr(holder["transformers"], "__version__", version)
    calls, forward = [], CLIPVisionModel.forward
    monkeypatch.setattr(CLIPVisionModel, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    command(usage.RUN_WITH_FEATURES)
    assert (not calls, len(list(Path("features").iterdir()))) == (hit, 3 if hit else 6)
    assert_close(*([row["masked_entropy"] for row in rows(name)[:3]] for name in ("fresh.jsonl", "results.jsonl")))


def test_tlc_l_weights_give_the_same_confidences():
    assert_close(usage.confidences(), EXPECTED["tlc"]["confidences"])


def test_a_tlc_l_work_folder_resumes(monkeypatch):
    weights, features = load_file("estimator.safetensors"), load_file("work/1.safetensors")
    weights, features = ({name: x.clone() for name, x in one.items()} for one in (weights, features))
    untouched = Path("work/0.safetensors").stat().st_mtime_ns
    for name in ("estimator.safetensors", "work/1.safetensors"):
        Path(name).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", None)  # the checkpoint has every step
        assert_close(command(usage.TRAIN), EXPECTED["tlc"]["training"])
    torch.testing.assert_close(load_file("estimator.safetensors"), weights, rtol=0, atol=0)
    assert Path("work/0.safetensors").stat().st_mtime_ns == untouched
    extracted = load_file("work/1.safetensors")
    assert torch.equal(extracted["items"], features["items"])
    torch.testing.assert_close(extracted["image"], features["image"], rtol=1e-4, atol=1e-4)
    for *_, row, length in features["items"].tolist():
        torch.testing.assert_close(*(x["states"][row, :length] for x in (extracted, features)), rtol=1e-4, atol=1e-4)
    assert command(f"{usage.TRAIN} --epochs 2")["steps"] == 2  # another recipe trains on the same features


def test_captions_resume():
    released = rows("captions.jsonl")
    kept = tear("captions.jsonl", 1)
    assert command(usage.CAPTION)["added"] == 2
    assert Path("captions.jsonl").read_bytes().startswith(kept)
    assert_close(rows("captions.jsonl"), released)


def change_a_photo():
    """Its file keeps its old date, as when it is copied over with `cp -p`."""
    before = (path := Path("photos/1.png")).stat()
    path.write_bytes(Path("photos/7.png").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_caption_of_a_changed_photo_is_made_again(monkeypatch):
    released = rows("captions.jsonl")
    change_a_photo()
    assert command(usage.CAPTION)["added"] == 1
    *kept, new = rows("captions.jsonl")
    command(usage.CAPTION.replace("captions.jsonl", "fresh.jsonl"))
    assert kept == released[::2] and new == rows("fresh.jsonl")[1]
    monkeypatch.setattr(uq.tlc, "caption", None)  # the others were checked once, and are now known
    assert command(usage.CAPTION)["added"] == 0


@pytest.mark.parametrize("checked_before", [False, True])
def test_a_work_folder_learns_from_a_changed_photo_afresh(checked_before):
    released = {name: x.clone() for name, x in load_file("estimator.safetensors").items()}
    if checked_before:
        command(usage.TRAIN)
    change_a_photo()
    command(usage.TRAIN)
    command(usage.TRAIN.replace("estimator.safetensors --work work", "fresh.safetensors"))
    torch.testing.assert_close(*map(load_file, ("estimator.safetensors", "fresh.safetensors")), rtol=1e-3, atol=1e-4)
    assert not all(torch.allclose(x, released[name], atol=1e-5) for name, x in load_file("fresh.safetensors").items())


def test_a_method_of_ones_own_finds_the_same_in_its_batch():
    assert_close(usage.batch_contents(), EXPECTED["batch"])
