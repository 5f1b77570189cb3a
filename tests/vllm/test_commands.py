"""`run`, `fit`, `serve` and `doctor` with `--engine vllm`, in the order in which a team would use them."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import openai
import pytest

import uqkernels as uq
import uqkernels.vllm as uqv
from tests.support import tiny
from tests.vllm import engines, servers
from uqkernels.cli import main
from uqkernels.scoring.calibration import Calibration
from uqkernels.vllm import doctor

GRID = ["--layers", "1:4", "0:2", "--mask-ratio", "0.5", "0.25", "--max-new-tokens", "6", "--claims"]
GIVEN = {"claim": "Yes, there are two dogs here.", "field": '{"pet": "dog"}'}
VLLM = ["--engine", "vllm", *servers.SMALL]


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "uqkernels", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def rows(path):
    return {row["id"]: row for row in map(json.loads, path.read_text().splitlines())}


@pytest.fixture(scope="module")
def runs(checkpoint, tmp_path_factory):
    """The folder of a data set that both engines have run, and what vLLM's run printed."""
    folder, items = tmp_path_factory.mktemp("runs"), []
    for number in range(60):
        engines.photo(number).save(folder / f"{number}.png")
        item = {"id": str(number), "image": f"{number}.png", "question": f"Is there a cat, {number}?"}
        given = {"answer": GIVEN["claim"], "correct": number % 2 == 0}
        items.append({**item, **(given if number >= 10 else {"boxes": [[0, 0, 20, 20]]})})
        fields = {"answer": GIVEN["field"], "fields": {"pet": "dog" if number % 3 else "cat"}}
        items += [{**item, **fields, "id": f"json {number}"}] * (number >= 10)
    items.append({"id": "long", "image": "0.png", "question": "Why? " * 100})
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in items))
    options = ["run", str(folder / "data.jsonl"), "--model", checkpoint("llava"), *GRID]
    assert main([*options, "--out", str(folder / "hf.jsonl"), "--replay", "cached", "--methods", "single_pass"]) == 0
    options += ["--out", folder / "vllm.jsonl", "--json"]
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="1"):  # the default: the engine has a process
        command(*options, "--methods", "perplexity", *VLLM)
    return folder, command(*options, "--methods", "single_pass", "semantic_entropy", *VLLM)


def test_run_writes_the_rows_of_transformers_and_names_the_methods_that_it_lacks(runs):
    folder, done = runs
    ours, theirs = rows(folder / "vllm.jsonl"), rows(folder / "hf.jsonl")
    assert json.loads(done.stdout)["failed"] == 1 and "320" in ours.pop("long")["error"]
    assert "contextual_lens, semantic_entropy will not be computed" in " ".join(done.stderr.split())
    for name, row in ours.items():
        wanted = theirs[name]
        assert row.keys() == wanted.keys() and row["settings"] == {**wanted["settings"], "engine": "vllm"}
        assert (row["answer"], row["token_ids"]) == (wanted["answer"], wanted["token_ids"])
        assert row["masked_entropy"] == pytest.approx(wanted["masked_entropy"], abs=1e-4)
        scores = {x: y for x, y in wanted["scores"].items() if x not in ("contextual_lens", "doubt")}
        assert {x: y for x, y in row["scores"].items() if x != "doubt"} == pytest.approx(scores, rel=1e-3, abs=1e-4)
        if "box_attention" in row:
            assert row["box_attention"]["inside"] == pytest.approx(wanted["box_attention"]["inside"], rel=5e-3)


def test_a_calibration_from_that_run_serves_the_same_risks_and_abstains(runs, checkpoint):
    folder, path = runs[0], runs[0] / "calibration.json"
    assert main(["fit", str(folder / "vllm.jsonl"), "--out", str(path)]) == 0
    calibration, model = Calibration.load(path), checkpoint("llava")
    questions = [[engines.photo(number), f"Is there a cat, {number}?"] for number in range(8)]
    found = rows(folder / "vllm.jsonl")
    risks = [
        engines.expected(model, parts, found[str(number)]["token_ids"], None, calibration=calibration).risk
        for number, parts in enumerate(questions)
    ]
    threshold = sum(sorted(risks)[3:5]) / 2
    path.write_text(json.dumps({**json.loads(path.read_text()), "threshold": threshold}))

    own = ("--dtype", "float32", "--enforce-eager", "--block-size", "32", "--served-model-name", "prod")  # no length
    with servers.serving(servers.OURS, model, "--calibration", str(path), *own) as server:
        model = "prod"
        for parts, risk in zip(questions, risks, strict=True):
            options = {"model": model, "messages": engines.messages(parts), "max_tokens": 6}
            options["extra_body"] = {"uncertainty": {"abstain": True}}
            message = server.client.chat.completions.create(**options).choices[0].message
            deltas = [own.choices[0].delta for own in server.client.chat.completions.create(**options, stream=True)]
            assert message.uncertainty["risk"] == pytest.approx(risk, abs=1e-4)
            assert message.uncertainty["abstained"] == deltas[-1].uncertainty["abstained"] == (risk > threshold)
            assert (message.content is None) == (message.refusal is not None) == (risk > threshold)
            assert "".join(own.content or "" for own in deltas) == (message.content or "")
            image = {"type": "input_image", "image_url": engines.data_url(parts[0])}
            asked = [{"role": "user", "content": [image, {"type": "input_text", "text": parts[1]}]}]
            response = server.client.responses.create(
                model=model, input=asked, max_output_tokens=6, extra_body=options["extra_body"]
            )
            assert (response.output[0].content[0].type == "refusal") == (risk > threshold)
        options["messages"].insert(0, {"role": "system", "content": "Be brief."})
        with pytest.raises(openai.BadRequestError, match="system"):
            server.client.chat.completions.create(**options)


@pytest.mark.parametrize("unit", ["claim", "field"])
def test_a_calibration_for_claims_or_fields_is_fitted_and_used(runs, checkpoint, unit):
    found, folder, model = rows(runs[0] / "vllm.jsonl"), runs[0], checkpoint("llava")
    for number, row in enumerate(found.values()):  # as a user may label the claims in a results file
        for claim in row.get("claims") or ():
            claim["correct"] = number % 3 > 0 if claim["kind"] == "object" else claim["correct"]
    (folder / "labelled.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in found.values()))
    path = folder / f"{unit}.json"
    assert main(["fit", str(folder / "labelled.jsonl"), "--unit", unit, "--out", str(path)]) == 0
    calibration, text = Calibration.load(path), GIVEN[unit]
    with engines.engine(model, uqv.engine_options(calibration=path)) as llm:
        (answer,) = engines.score(llm, parts := [engines.photo(99), "Is there a cat?"], text)
    wanted = engines.expected(model, parts, answer.token_ids, None, calibration=calibration)
    assert answer.doubt_weights == wanted.doubt_weights and answer.doubt_weights.startswith("calibration")
    ours, theirs = ([own for own in x.claims if own.kind in calibration.rules] for x in (answer, wanted))
    assert [own.doubt for own in ours] == pytest.approx([own.doubt for own in theirs], abs=1e-3) != []


def test_doctor_holds_the_engine_to_the_definition_and_says_what_scoring_costs(checkpoint, capsys):
    with mock.patch.multiple(doctor, _BATCHES=(1, 4), _ROUNDS=1), engines.running(lambda: None):
        assert main(["doctor", "--json", "--model", checkpoint("qwen3_vl"), *VLLM]) == 0
    report = json.loads(re.search(r'\{\s*"versions".*', capsys.readouterr().out, re.DOTALL)[0])  # after vLLM's log
    assert len(report["model"]["checks"]) == 10 and max(own["error"] for own in report["model"]["checks"]) < 1e-4
    assert [(own["batch"], own["rounds"]) for own in report["model"]["cost"]] == [(1, 1), (4, 1)]
    assert all(min(own["requests_per_second"], own["vauq"], own["claims"]) > 0 for own in report["model"]["cost"])


def test_the_definition_for_a_model_whose_pixels_have_a_mask_of_their_own():
    """One tile, so that the image's tokens end before the mask's 32 columns do."""
    model, whole = tiny.build("smolvlm"), tiny.batch("smolvlm")
    ids, pixels = whole["input_ids"][:, 19:], whole["pixel_values"][:, :1]
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "pixel_values": pixels}
    inputs["pixel_attention_mask"] = pixels[:, :, 0].isfinite()
    (answer,) = uq.score(model, inputs, [[5, 6, 7]], engines.CONFIG)
    stock = doctor.stock_values(model, inputs, answer)
    assert answer.token_masked_entropy == pytest.approx(stock.token_masked_entropy, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--engine", "vllm", "--replay", "exact"], "only --replay cached"),
        (["serve", "--engine", "vllm", "--upstream", "http://127.0.0.1:1"], "--upstream is not for --engine vllm"),
        (["serve", "--engine", "vllm", "--methods", "eigenscore"], "cannot compute eigenscore"),
        (["serve", "--max-model-len", "99"], "unrecognized arguments: --max-model-len 99"),
        (["doctor", "--engine", "vllm"], "--model"),
        (["doctor", "--engine", "vllm", "--model", "any", "--no-such-option"], "--no-such-option"),
    ],
)
def test_a_wrong_option_is_one_line(arguments, cause, capsys):
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
