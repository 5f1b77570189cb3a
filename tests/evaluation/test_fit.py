import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import uqkernels as uq
from tests.evaluation.conftest import photo, questions, read_lines, write_lines
from uqkernels.evaluation.analysis import answer_fitting, fitting, labelled, metrics, risk_models
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.files import arrays
from uqkernels.hf.models.loading import load
from uqkernels.scoring.calibration import SETTINGS


@pytest.fixture(autouse=True)
def coarser_search(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 200)
    monkeypatch.setattr(risk_models, "ALPHAS", risk_models.ALPHAS[::5])
    monkeypatch.setattr(risk_models, "_STRENGTHS", (0.3, 10.0))


def made_up(count, signal):
    """Two rows an image. "vauq": the second mask ratio at alpha 2 tells. "state": a state does. "image": a state
    tells only which image it is, and the label is the image's, so a probe wins only if images leak across folds."""
    random = np.random.default_rng(0)
    settings = dict.fromkeys(SETTINGS) | {"grid": [["exact", 1, 3, 0.2], ["exact", 1, 3, 0.6]], "state_layer": 2}
    entropy, information = 5 + random.normal(size=count), random.normal(size=(count, 2)) / 2
    states, noise = random.normal(size=(count, 40)), random.normal(size=count)
    if signal == "image":
        states, noise = states[::2].repeat(2, 0), noise[::2].repeat(2)
    logit = {"vauq": entropy - 5 - 2 * information[:, 1], "state": states[:, 0], "image": noise}[signal]
    return [
        {
            "id": n,
            "answer": "yes",
            "correct": bool(logit[n] + 0.2 * noise[n] < 0),
            "scores": {"entropy": entropy[n], "vauq": entropy[n] - information[n, 1]},
            "columns": {"kind": "ab"[n // 2 % 2]},
            "images": [str(n // 2)],
            "seconds": {"vauq": 0.25},
            "masked_entropy": (entropy[n] + information[n]).tolist(),
            "features": {"exact": [arrays.pack(random.random(4)), arrays.pack(states[n])]},
            "settings": settings,
        }
        for n in range(count)
    ]


@pytest.fixture
def fit(command, tmp_path):
    def call(rows, *options, status=0):
        out = tmp_path / "calibration.json"
        printed = command("fit", write_lines(tmp_path / "rows.jsonl", rows), "--out", out, *options, status=status)
        return printed if status else (uq.Calibration.load(out), printed)

    return call


def test_it_finds_the_planted_ratio_and_alpha_and_a_threshold(fit):
    calibration, printed = fit(made_up(600, "vauq"), "--max-error", "20%")
    assert calibration.config.mask_ratio == 0.6 and calibration.config.alpha == pytest.approx(2, abs=0.25)
    assert calibration.state_layer is None and "did not win" in printed
    assert calibration.threshold is not None and calibration.measured["trained_on"] == 400
    assert calibration.measured["threshold_test"]["items"] == 100


def test_it_keeps_a_probe_that_wins_and_shows_both_controls(fit):
    calibration, printed = fit(made_up(300, "state"), "--max-error", 0.01)
    assert calibration.state_layer == 2 and np.argmax(calibration.weights) == 4 + 4
    assert all(x in printed for x in ("habits", "kind and answer text", "Kind unseen", "cannot support a threshold"))
    assert calibration.threshold is None and calibration.measured["trained_on"] == 300
    assert calibration.measured["out_of_fold"]["risk"]["auroc"] > 0.85


def test_nothing_leaks_between_questions_about_one_image(fit):
    calibration, _ = fit(made_up(120, "image"), "--by", "file")
    assert calibration.measured["out_of_fold"]["probe"]["auroc"] < 0.65


def test_what_cannot_be_fitted(fit):
    rows = made_up(100, "vauq")
    assert "too few items" in fit(rows[:30], status=2)
    assert "one class only" in fit([row | {"correct": True} for row in rows], status=2)
    assert "no cached replay" in fit(rows, "--replay", "cached", status=2)
    assert "dtype" in fit([*rows, rows[0] | {"settings": rows[0]["settings"] | {"dtype": "float16"}}], status=2)
    assert "lack" in fit([{name: row[name] for name in ("correct", "scores")} for row in rows], status=2)


def test_eval_gives_scikit_learns_auroc_and_a_page_in_which_text_stays_text(command, tmp_path):
    rows = [row | {"answer": "<script>x</script>", "heatmap": '"><script>'} for row in made_up(100, "vauq")]
    rows[0]["columns"], rows[1]["scores"]["<b>"] = {"kind": "<i>"}, 1.0
    path = write_lines(tmp_path / "rows.jsonl", [*rows, {"id": "x", "error": "why"}])
    figures = json.loads(command("eval", path, "--by", "kind", "--json", "--report", tmp_path / "report.html"))
    wrong = [not row["correct"] for row in rows]
    own, entropy = (roc_auc_score(wrong, [row["scores"][name] for row in rows]) for name in ("vauq", "entropy"))
    vauq = figures["methods"]["vauq"]
    assert (vauq["auroc"], vauq["versus_entropy"], vauq["seconds"]) == pytest.approx((own, own - entropy, 0.25))
    assert vauq["interval"][0] < own < vauq["interval"][1]
    assert figures["methods"]["entropy"]["versus_entropy_interval"] == [0, 0]
    assert figures["left_out"] == {"failed": 1} and "one class only" in figures["parts"]["<i>"]["note"]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;x" in page and not any(tag in page for tag in ("<script", "<i>", "http:", "https:"))
    assert f"{100 * own:.1f}" in command("eval", path)
    assert "too few items" in command("eval", write_lines(path, rows[:12]), "--report", tmp_path / "report.html")
    assert "no column 'topic'" in command("eval", path, "--by", "topic", status=2)


@pytest.mark.smoke
@pytest.mark.parametrize(("replay", "probe"), [("exact", True), ("cached", True), ("cached", False)])
def test_run_ask_and_the_api_give_the_risk_that_was_fitted(
    run, command, tmp_path, model_folder, monkeypatch, replay, probe
):
    data = questions(tmp_path, 14)
    prompt = ("--system", "Be brief.", "--instruction", "Yes?")
    rows = run(data, *prompt, "--replay", "cached", "exact", "--mask-ratio", 0.3, 0.8, "--batch-size", 14)
    write_lines(tmp_path / "out.jsonl", [row | {"correct": n % 3 == 0} for n, row in enumerate(rows)])
    monkeypatch.setattr(answer_fitting, "_MIN_ITEMS", 10)
    monkeypatch.setattr(answer_fitting, "_MIN_EACH", 4)
    monkeypatch.setattr(answer_fitting, "measure", lambda *_: {})
    monkeypatch.setattr(fitting, "with_tested_cut_off", lambda *_: None)
    read = labelled.read_labelled([tmp_path / "out.jsonl"], features=True)
    evidence, _ = answer_fitting.gather(read, replay)
    trained = risk_models.train(evidence)
    model = trained.probe if probe else trained.vauq
    monkeypatch.setattr(answer_fitting, "train", lambda *_: trained._replace(chosen=model))
    expected, path = model.risk(evidence), tmp_path / "calibration.json"
    calibration = replace(answer_fitting.fit(read, replay), threshold=float(expected[0]) - 0.001)
    calibration.save(path)
    assert np.ptp(expected[:3]) > 1e-3

    again = run(data[:3], "--calibration", path, out="again.jsonl")
    assert [row["risk"] for row in again] == pytest.approx(expected[:3], abs=1e-4)
    ask = ("ask", tmp_path / "0.png", "What?", "--calibration", path, "--max-new-tokens", 3)
    asked = json.loads(command(*ask, "--json"))
    assert asked["risk"] == pytest.approx(expected[0], abs=1e-4) and asked["abstain"] and again[0]["abstain"]
    loaded, items = load(model_folder, system="Be brief."), list(DataSet(str(tmp_path / "data.jsonl")))
    inputs = loaded.prompts([item.load().images for item in items], [item.prompt("Yes?") for item in items])
    for answers in (
        uq.generate(loaded.model, inputs, calibration=path, max_new_tokens=3),
        uq.score(loaded.model, inputs, [row["token_ids"] for row in again], calibration=calibration),
    ):
        assert [answer.risk for answer in answers] == pytest.approx(expected[:3], abs=1e-4)

    other = "cached" if replay == "exact" else "exact"
    for option, value in (("replay", other), ("dtype", "bfloat16"), ("resolution", 99), ("system", "No.")):
        assert f"fitted with {option}" in command(*ask, f"--{option}", value, status=2)
        assert f"fitted with {option}" in run(
            data, "--calibration", path, f"--{option}", value, out="x.jsonl", status=2
        )
    with pytest.raises(uq.InputError, match="fitted with mask_ratio"):
        uq.generate(loaded.model, inputs, uq.VAUQConfig(mask_ratio=0.5, replay=replay), calibration=path)
    loaded.model.get_decoder().norm.weight.data += 0.01
    with pytest.raises(uq.InputError, match="other weights"):
        uq.generate(loaded.model, inputs, calibration=path)
    with pytest.raises(uq.InputError, match="fitted with dtype"):
        uq.generate(loaded.model.to(torch.bfloat16), inputs, calibration=path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3"), ({"format": "x"}, "not a calibration"), ({"weights": ["x"]}, "damaged")]
    + [({name: None}, "damaged") for name in ("config", "settings", "bias")],
)
def test_a_damaged_file_is_refused(command, tmp_path, change, message):
    good = uq.Calibration(uq.VAUQConfig(range(1, 2), 0.5, 1), dict.fromkeys(SETTINGS), (1.0,), 0.0)
    photo(0).save(tmp_path / "0.png")
    path = write_lines(tmp_path / "calibration.json", [good.to_json() | change])
    assert message in command("ask", tmp_path / "0.png", "What?", "--calibration", path, status=2)


@pytest.mark.real_model
def test_the_example_calibration_fits_the_real_model_and_doubts_a_wrong_answer(command, tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    asked = {
        "image": str(examples / "photos/chelsea.png"),
        "question": "How many cats are in the image? Answer with a number.",
    }
    data = write_lines(tmp_path / "data.jsonl", [asked | {"answer": answer} for answer in ("1.", "3.")])
    command("run", data, "--out", tmp_path / "out.jsonl", "--calibration", examples / "smolvlm-256m.calibration.json")
    right, wrong = (row["risk"] for row in read_lines(tmp_path / "out.jsonl"))
    assert right < 0.3 and wrong > right
