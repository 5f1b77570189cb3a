import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import filelock
import numpy as np
import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.evaluation.conftest import photo, questions
from tests.serving.servers import wait_until
from uqkernels.baselines import Batch
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.run.pictures import box_attention
from uqkernels.evaluation.run.scorer import Scorer
from uqkernels.hf.models.loading import load


def assert_same_rows(rows, expected):
    assert [(row["id"], row["token_ids"]) for row in rows] == [(row["id"], row["token_ids"]) for row in expected]
    for row, other in zip(rows, expected, strict=True):
        assert row["scores"] == pytest.approx(other["scores"], rel=1e-4, abs=1e-4)


@pytest.mark.smoke
def test_every_recorded_setting_equals_the_api(run, tmp_path, model_folder):
    data = questions(tmp_path, 4)
    data[1] |= {"answer": "two cats", "correct": True}
    data[2]["image"] = ["0.png", "1.png"]
    grid = ("--layers", "1:3", "0:4", "--mask-ratio", 0.5, 1, "--replay", "exact", "cached", "--alpha", 0.7)
    rows, loaded = run(data, *grid), load(model_folder)
    assert [row["correct"] for row in rows] == [False, True, False, False]
    assert rows[1]["answer"] == "two cats" and rows[1]["token_ids"] == loaded.answer_ids("What??", "two cats")
    for item, row in zip(DataSet(str(tmp_path / "data.jsonl")), rows, strict=True):
        inputs = loaded.prompts([item.load().images], [item.question])
        configs = [uq.VAUQConfig(range(a, b), ratio, 0.7, replay) for replay, a, b, ratio in row["settings"]["grid"]]
        answers = [uq.score(loaded.model, inputs, [row["token_ids"]], config)[0] for config in configs]
        assert len(answers) == 8 and row["masked_entropy"] == pytest.approx(
            [a.masked_entropy for a in answers], abs=1e-4
        )
        expected = {"vauq": answers[0].vauq, "vauq_cached": answers[4].vauq, "entropy": answers[0].entropy}
        expected["image_information"] = -answers[0].image_information
        assert {name: row["scores"][name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_it_resumes_from_any_byte(run, tmp_path):
    data, out = questions(tmp_path, 5), tmp_path / "out.jsonl"
    whole, content = run(data), out.read_bytes()
    end = content.index(b"\n")
    for size in (0, 3, end - 9, end, end + 1, len(content) - 20):
        out.write_bytes(content[:size])
        assert_same_rows(run(data), whole)


@pytest.mark.slow
def test_it_resumes_after_a_sigkill(run, tmp_path, model_folder):
    data, out = questions(tmp_path, 60), tmp_path / "out.jsonl"
    whole = run(data, out="whole.jsonl")
    options = ["--out", out, "--model", model_folder, "--max-new-tokens", "3", "--batch-size", "3"]
    with subprocess.Popen([sys.executable, "-m", "uqkernels", "run", tmp_path / "data.jsonl", *options]) as process:
        try:
            wait_until(lambda: process.poll() is not None or (out.exists() and out.stat().st_size), 300)
        finally:
            process.kill()
    assert 0 < out.read_bytes().count(b"\n") < len(data)
    assert_same_rows(run(data), whole)


def test_it_refuses_to_resume_under_other_settings_and_loses_nothing(run, tmp_path):
    data, out = questions(tmp_path, 3), tmp_path / "out.jsonl"
    run(data, "--limit", 2, "--methods", "eigenscore")
    content = out.read_bytes()
    assert "alpha 0.6, not 2.0" in run(data, "--alpha", 2, status=2)
    assert "samples 10, not 3" in run(data, "--methods", "eigenscore", "--samples", 3, status=2)
    assert "also has the methods eigenscore" in run(data, status=2)
    assert "other data" in run(data[::-1], status=2)
    assert "more rows" in run(data[:1], status=2)
    with filelock.FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another run" in run(data, status=2)
    assert out.read_bytes() == content
    out.write_text("my notes")
    assert "not a result" in run(data, status=2) and out.read_text() == "my notes"
    assert "the data itself" in run(data, out="data.jsonl", status=2)


def test_a_bad_item_is_recorded_and_tried_again(run, tmp_path):
    data = questions(tmp_path, 6)
    good = run(data, out="good.jsonl")
    bad = [data[0], data[1] | {"image": "absent.png"}, data[2] | {"question": "<image>?"}, [], *data[4:]]
    rows = run(bad)
    reasons = ("no image at", "control token", "line 4")
    assert all(reason in row["error"] for reason, row in zip(reasons, rows[1:4], strict=True))
    assert_same_rows([rows[0], *rows[4:]], [good[0], *good[4:]])
    assert_same_rows(run(data), good)


def test_a_method_is_added_without_generating_even_across_a_kill(run, tmp_path, monkeypatch):
    data, methods = (
        questions(tmp_path, 5, boxes=[[4, 4, 20, 20]]),
        ("--methods", "single_pass", "masking", "eigenscore"),
    )
    together = run(data, *methods, "--batch-size", 2, out="together.jsonl")
    before = run(data)
    monkeypatch.setattr(Batch, "generate", None)
    score, calls = Scorer.__call__, []

    def dies_in_its_second_batch(self, items, earlier):
        calls.append(len(items))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return score(self, items, earlier)

    monkeypatch.setattr(Scorer, "__call__", dies_in_its_second_batch)
    run(data, *methods, status=130)
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == before
    assert_same_rows(run(data, *methods), together)
    assert calls == [3, 2, 2] and not list(tmp_path.glob(".*.rewriting"))


class Length:
    name = "length"

    def __call__(self, batch):
        return [len(question.text) for question in batch.questions]


def test_a_method_of_ones_own(run, tmp_path):
    data = questions(tmp_path, 3)
    assert [row["scores"]["length"] for row in run(data, "--methods", f"{__name__}:Length")] == [5, 6, 7]
    assert "no method 'size'" in run(data, "--methods", "size", status=2)


def test_questions_about_one_image_share_its_features(model_folder, run, tmp_path):
    run(questions(tmp_path, 6), "--limit", 1)
    scorer, items = Scorer(load(model_folder)), list(DataSet(str(tmp_path / "data.jsonl")))
    scorer.options = type(scorer.options)(max_new_tokens=1)
    rows = scorer(items[:3]) + scorer(items[3:])
    assert scorer.features.misses == len({row["images"][0] for row in rows}) == 3


def test_photos_score_as_a_viewer_shows_them(run, tmp_path):
    colour, grey = photo(0), photo(1).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    colour.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    alpha = np.full((40, 48, 1), 255, np.uint8)
    alpha[:20] = 0
    Image.fromarray(np.dstack([colour, alpha])).save(tmp_path / "clear.png")
    colour.quantize(16).save(tmp_path / "palette.gif")
    grey.save(tmp_path / "grey.png")
    Image.fromarray(np.dstack([255 - np.asarray(colour), 0 * alpha]), "CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    over_white = Image.fromarray(np.where(alpha, colour, 255).astype(np.uint8))
    shown = {"rotated.png": colour, "clear.png": over_white, "palette.gif": colour.quantize(16), "cmyk.tif": colour}
    shown |= {"grey.png": grey, "deep.png": grey}
    for name, image in shown.items():
        image.convert("RGB").save(tmp_path / f"{name}.bmp")
    rows, expected = (
        run([{"image": name + suffix, "question": "What?"} for name in shown], out=f"out{suffix}.jsonl")
        for suffix in ("", ".bmp")
    )
    assert_same_rows(rows, expected)
    assert [row["images"] for row in rows] == [row["images"] for row in expected]


def test_attention_inside_and_outside_a_box():
    tokens = torch.tensor([[0, 0, 0.5, 1], [torch.nan] * 4, [0.5, 0, 1, 1]])
    mass = torch.tensor([[0.6, 9.0, 0.3]])
    # The box covers the left token and half of the right one.
    found = box_attention(mass, tokens, torch.tensor([[0, 0, 0.75, 1]]))
    assert found == {"inside": [pytest.approx(0.75 / 1.5)], "outside": [pytest.approx(0.3)]}
    assert box_attention(mass, tokens, torch.tensor([[0.0, 0, 1, 1]])) is None


def test_a_judge_labels_by_majority_of_three(run, tmp_path):
    replies = {
        "What?\n": ["Correct", "Incorrect.", "correct"],
        "What??\n": ["It is not correct", "Correct", "Incorrect"],
        "What???\n": ["Correct", "Incorrect", "Hmm"],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            left = next(left for question, left in replies.items() if question in asked)
            self.send_response(200 if left and self.path == "/v1/chat/completions" else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": left and left.pop()}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = ("--judge", f"http://127.0.0.1:{server.server_port}/v1", "--judge-model", "j")
        data = questions(tmp_path, 4)
        assert "the judge at" in run(data, *judge, status=2)  # it refuses the fourth item, and the first batch stays
        replies["What?\n"] = ["Correct"] * 3
        assert [row["correct"] for row in run(data, *judge)] == [True, False, None, True]
        server.shutdown()
