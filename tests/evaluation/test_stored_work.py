"""What the commands have stored is never mixed with other data, replaced by mistake or lost."""

import base64
import contextlib
import io
import json
import re
import resource
import shutil
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.evaluation.conftest import photo, questions, read_lines, write_lines
from tests.evaluation.test_fit import made_up
from uqkernels.baselines import Batch
from uqkernels.files import images
from uqkernels.files.images import pixel_hashes


@contextlib.contextmanager
def full_disk():
    """The kernel refuses to write a file past its 100th byte. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def two_pages(path):
    photo(0).save(path, save_all=True, append_images=[photo(1)])
    return path


def as_first_released(path):
    write_lines(path, [{name: x for name, x in row.items() if name != "files"} for row in read_lines(path)])


@pytest.mark.parametrize("released", [False, True])
def test_a_changed_photo_is_refused_and_one_that_was_only_saved_again_is_not(run, tmp_path, released):
    data, out = questions(tmp_path, 3), tmp_path / "out.jsonl"
    run(data)
    if released:
        as_first_released(out)
    content = out.read_bytes()
    photo(9).save(tmp_path / "1.png")
    for options in ((), ("--methods", "perplexity")):
        assert "1.png or the choice of pages has changed" in run(data, *options, status=2)
    photo(1).save(tmp_path / "1.png", compress_level=0)
    run(data)
    assert out.read_bytes() == content


@pytest.mark.parametrize("embedded", [False, True])
def test_results_hold_no_photo_and_the_report_reads_the_users_own(run, command, tmp_path, embedded):
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (48, 40), "blue").save(photos / "a.png")
    data, place = [{"image": "photos/a.png", "question": "What?", "answers": ["x"]}], photos
    if embedded:
        rows = [data[0] | {"image": {"bytes": x}} for x in (b"none", (photos / "a.png").read_bytes())]
        pd.DataFrame(rows).to_parquet(data := tmp_path / "data.parquet")
        place = data
    row = run(data)[-1]
    assert row["correct"] is False and "/9j/" not in json.dumps(row) and len(json.dumps(row["attention_map"])) < 2000

    def report(*options):
        said = command("eval", tmp_path / "out.jsonl", "--report", tmp_path / "page.html", *options)
        page = (tmp_path / "page.html").read_text()
        found = re.findall(r"base64,([^\"]+)", page)
        assert ("holds copies of the photos" in said) == ("holds copies of your photos" in page) == bool(found)
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(x)))).astype(int) for x in found]

    (picture,) = report()
    assert (picture[..., 2] - picture[..., 0]).max() > 200  # the lit core shows the photo's blue
    moved = place.rename(place.with_stem("moved"))
    assert report() == [] and len(report("--images", moved)) == 1
    if not embedded:
        photo(0).save(moved / "a.png")
        assert report("--images", moved) == []


def test_run_shows_every_page_or_the_chosen_ones(run, tmp_path):
    data = [{"image": two_pages(tmp_path / "a.tif").name, "question": "What?"}]
    assert run(data)[0]["images"] == pixel_hashes([photo(0), photo(1)])
    assert "has changed" in run(data, "--pages", 2, status=2)
    assert run(data, "--pages", 2, "--overwrite")[0]["images"] == pixel_hashes([photo(1)])


def test_an_image_that_the_first_release_misread_is_scored_again(run, tmp_path):
    data = [{"image": name, "question": "What?"} for name in ("a.tif", "b.tif")]
    photo(0).save(tmp_path / "a.tif")
    Image.new("L", (48, 40)).save(tmp_path / "b.tif")
    run(data)  # as it saw these two files: the first page alone, and black
    as_first_released(tmp_path / "out.jsonl")
    two_pages(tmp_path / "a.tif")
    Image.fromarray(np.asarray(grey := photo(2).convert("L")) / np.float32(256)).save(tmp_path / "b.tif")
    first, second = run(data)
    assert len(first["images"]) == 2 and second["images"] != pixel_hashes([Image.new("RGB", grey.size)])


def test_a_fax_that_an_older_release_squashed_is_scored_again(run, tmp_path, monkeypatch):
    photo(0).save(tmp_path / "a.tif", dpi=(200, 100))
    with monkeypatch.context() as older:
        older.setattr(images, "_square_size", lambda image: image.size)
        assert run(data := [{"image": "a.tif", "question": "What?"}])[0]["images"] == pixel_hashes([photo(0)])
    assert run(data)[0]["images"] == pixel_hashes([photo(0).resize((48, 80))])


def test_corrected_kinds_and_truths_relabel_without_generating(run, tmp_path, monkeypatch):
    data = questions(tmp_path, 4, kind="old")
    data[3] |= {"answer": "<think>x</think> y", "correct": False}
    before = run(data, "--claims")
    monkeypatch.setattr(Batch, "generate", None)
    data[0]["kind"], data[1]["answers"], data[2]["answers"], data[3]["correct"] = "new", [before[1]["answer"]], [], True
    after = run(data, "--claims")
    assert [(row["columns"]["kind"], row["correct"]) for row in after] == [
        ("new", False), ("old", True), ("old", None), ("old", True),
    ]  # fmt: skip
    for old, new in zip(before, after, strict=True):
        assert all(old[name] == new[name] for name in ("answer", "scores", "seconds"))
        assert all(claim["correct"] is new["correct"] for claim in new["claims"] if claim["kind"] == "answer")
    assert after[1]["answers"] == data[1]["answers"] and run(data, "--claims") == after
    del data[3]["correct"]
    assert [run([*data[:3], data[3] | {"answers": x}], "--claims")[3]["correct"] for x in "xy"] == [False, True]
    assert "other data" in run([data[0] | {"question": "Why?"}, *data[1:]], "--claims", status=2)


def test_a_corrected_field_is_relabelled(run, tmp_path):
    (item,) = questions(tmp_path, 1, answers=None, answer='{"total": "9.50"}')
    for truth, label in (("9.60", False), ("9.5", True), (None, None)):
        (row,) = run([item | {"fields": {"total": truth}}])
        assert (row["correct"], row["fields"]["total"]["correct"], row["fields"]["total"]["truth"]) == (
            label,
            label,
            truth,
        )


@pytest.fixture
def results(tmp_path):
    return write_lines(tmp_path / "results.jsonl", made_up(60, "vauq"))


@pytest.mark.parametrize(("name", "out"), [("fit", "questions.json"), ("eval", "questions.csv"), ("eval", "my.html")])
def test_only_an_empty_file_or_ones_own_kind_is_replaced(command, results, tmp_path, name, out):
    (out := tmp_path / out).write_text(theirs := '[{"question": "Why?"}]')
    line = (name, results, "--out", out, *["--no-probe"] * (name == "fit"))
    assert "--overwrite" in command(*line, status=2) and out.read_text() == theirs
    command(*line, "--overwrite")
    ours = out.read_text()
    for content in (ours + " ", ""):
        out.write_text(content)
        command(*line)
        assert out.read_text() == ours != theirs
    assert "would overwrite" in command(name, results, "--out", results, "--overwrite", status=2)


def test_run_keeps_another_tools_error_lines(run, tmp_path):
    out = write_lines(tmp_path / "out.jsonl", theirs := [{"id": "q0", "error": None, "response": "a costly answer"}])
    assert "not a result" in run(questions(tmp_path, 2), status=2) and read_lines(out) == theirs
    out.write_text(joined := json.dumps(theirs[0]) * 2)  # with no newline, like a torn row of ours
    assert "not a result" in run(questions(tmp_path, 2), status=2) and out.read_text() == joined
    assert len(run(questions(tmp_path, 2), "--overwrite")) == 2


@pytest.mark.parametrize(("option", "name"), [("--heatmap", "a.jpg"), ("--heatmap", "a.png"), ("--html", "a.html")])
def test_ask_replaces_only_its_own_pictures(command, model_folder, tmp_path, option, name):
    photo(5).save(out := tmp_path / name, "PNG")
    line = ("ask", two_pages(tmp_path / "a.tif"), "What?", "--model", model_folder, "--max-new-tokens", 1, option, out)
    assert "--overwrite" in command(*line, status=2) and Image.open(out).tobytes() == photo(5).tobytes()
    shown = [json.loads(command(*line, *more, "--json")) for more in (["--overwrite"], ["--pages", 2])]
    assert [len(answer["image_attention"]) for answer in shown] == [32, 16]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_ask_replaces_its_own_heat_map_and_no_other_picture(command, model_folder, tmp_path, name):
    out = tmp_path / name
    line = ("ask", two_pages(tmp_path / "a.tif"), "What?", "--model", model_folder, "--max-new-tokens", 1)
    Image.new("RGB", (500, 99), "white").save(out)
    before = out.read_bytes()
    assert "--overwrite" in command(*line, "--heatmap", out, status=2) and out.read_bytes() == before
    command(*line, "--heatmap", out, "--overwrite")
    command(*line, "--heatmap", out)
    assert out.read_bytes() != before


def test_updating_results_keeps_those_of_another_run_beside_them(run, tmp_path):
    run(questions(tmp_path, 2, kind="old"))
    theirs = run(questions(tmp_path, 4), "--alpha", 2, out="out.jsonl.partial")
    assert [row["columns"]["kind"] for row in run(questions(tmp_path, 2, kind="new"))] == ["new", "new"]
    assert read_lines(tmp_path / "out.jsonl.partial") == theirs


def test_fit_keeps_a_calibration_for_another_model_under_the_default_name(command, results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        command("fit", results, "--no-probe")
    first = (out := Path("calibration.json")).read_text()
    rows = [row | {"settings": row["settings"] | {"weights": "other"}} for row in read_lines(results)]
    other = write_lines(tmp_path / "other.jsonl", rows)
    assert "name another file with --out" in command("fit", other, "--no-probe", status=2) and out.read_text() == first
    claim = {"kind": "answer", "name": "", "text": "x", "signals": {}, "doubt": 0.5, "correct": True}
    claims = write_lines(tmp_path / "claims.jsonl", [row | {"claims": [claim]} for row in read_lines(results)])
    assert 'unit "answer", not "claim"' in command("fit", claims, "--unit", "claim", status=2)
    command("fit", other, "--no-probe", "--out", out)
    assert out.read_text() != first


@pytest.mark.parametrize("line", [("fit", "--no-probe"), ("eval",)])
def test_a_full_disk_keeps_the_old_file(command, results, tmp_path, line):
    line = (*line, results, "--out", out := tmp_path / "out")
    command(*line)
    content = out.read_bytes()
    with full_disk():
        error = command(*line, status=2)
    assert str(out) in error and error.count("\n") == 1
    assert out.read_bytes() == content and sorted(tmp_path.iterdir()) == [out, results]


def test_a_full_disk_stops_a_run_in_one_line_and_it_resumes(run, tmp_path):
    data, features = write_lines(tmp_path / "a.jsonl", questions(tmp_path, 4)), tmp_path / "features"
    (first,) = run(data, "--limit", 1)
    for options in (("--features", features), (), ("--methods", "perplexity")):
        with full_disk():
            error = run(data, *options, status=2)
        (line,) = (line for line in error.splitlines() if not line.startswith("Scoring"))
        assert line.startswith("uqkernels: ") and str(tmp_path) in line
    rows = run(data)
    assert not list(features.iterdir()) and rows[0] == first and all("scores" in row for row in rows)


def test_a_rewritten_file_keeps_its_mode_and_its_link(run, command, results, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name in ("out.jsonl", "fit.json"):
        (tmp_path / "elsewhere" / name).touch(0o600)
        (tmp_path / name).symlink_to(Path("elsewhere", name))
    run(data := questions(tmp_path, 2))
    assert "perplexity" in run(data, "--methods", "perplexity")[0]["scores"]
    command("fit", results, "--no-probe", "--out", tmp_path / "fit.json")
    for link in (tmp_path / "out.jsonl", tmp_path / "fit.json"):
        assert link.is_symlink() and link.stat().st_size and link.stat().st_mode & 0o777 == 0o600
    with filelock.FileLock(tmp_path / "elsewhere/.out.jsonl.lock"):
        assert "another run" in run(data, status=2)


@pytest.fixture
def caption(command, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed in range(3):
        photo(seed).save(f"photos/{seed}.jpg")
    fixed = ("--model", model_folder, "--beams", 2, "--max-new-tokens", 2, "--out", tmp_path / "out.jsonl")
    return lambda *arguments, status=0: command("caption", *arguments, *fixed, status=status)


def test_a_truncated_photo_gets_an_error_row_and_is_tried_again(caption, command):
    whole = (broken := Path("photos/1.jpg")).read_bytes()
    broken.write_bytes(whole[: len(whole) * 3 // 4])
    for _ in range(2):
        assert "1 failed" in caption("photos")
        rows = read_lines(Path("out.jsonl"))
        assert sorted((row["image"], "error" in row) for row in rows) == [(f"photos/{n}.jpg", n == 1) for n in range(3)]
    Path("truth.json").write_text('{"0": [], "1": [], "2": []}')
    assert json.loads(command("chair", "out.jsonl", "--truth", "truth.json", "--json"))["captions"] == 2
    broken.write_bytes(whole)
    assert "Added 1" in caption("photos") and ["caption" in row for row in read_lines(Path("out.jsonl"))] == [True] * 3


def test_caption_knows_an_image_however_its_path_is_spelt(caption, tmp_path):
    assert "Added 3" in caption("photos", tmp_path / "photos/0.jpg")
    assert "Added 0" in caption(tmp_path / "photos") and "Added 0" in caption("photos/../photos")
    shutil.copytree("photos", "copy")
    assert "Added 1" in caption("copy/0.jpg")
    Path("photos").rename("moved")
    assert "Added 0" in caption("moved")
    photo(9).save("copy/0.jpg")
    before = read_lines(Path("out.jsonl"))
    assert "Added 1" in caption("copy/0.jpg")
    *kept, new = read_lines(Path("out.jsonl"))
    assert kept == before[:3] and new["image"] == "copy/0.jpg" and new["hashes"] != before[3]["hashes"]


def test_caption_reads_documents_and_phones_photos_in_a_folder(caption, capsys):
    import pillow_heif

    Path("more").mkdir()
    pillow_heif.from_pillow(photo(0)).save("more/a.HEIC")
    photo(0).save("more/b.avif")
    two_pages("more/c.pdf")
    caption("more", "--pages", 1)
    assert "Added 1" in caption("more")
    found = [(Path(row["image"]).name, row.get("page")) for row in read_lines(Path("out.jsonl"))]
    assert found == [("a.HEIC", None), ("b.avif", None), ("c.pdf", None), ("c.pdf", 2)]
    Path("more/d.cr3").touch()
    assert "skipping 1 entries of more that are not image files, such as d.cr3" in caption(
        "more", "--drafts", 2, status=2
    )
