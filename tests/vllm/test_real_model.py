"""The real SmolVLM-256M without a server: the example in the docs, and `run` with fields."""

import json
import subprocess
import sys

import pytest

from tests.test_doc_examples import ROOT, examples

pytestmark = pytest.mark.real_model


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_example_runs_as_pasted():
    (code,) = examples(ROOT / "docs/vllm.md")
    assert "coffee" in python("-c", code).splitlines()[-1]


def test_run_extracts_fields(tmp_path):
    item = {"image": str(ROOT / "examples/photos/chelsea.png"), "fields": {"animal": "cat"}}
    (tmp_path / "data.jsonl").write_text(json.dumps(item))
    options = [
        "--resolution",
        512,
        "--max-new-tokens",
        20,
        "--engine",
        "vllm",
        "--enforce-eager",
        "--max-model-len",
        512,
    ]
    python("-m", "uqkernels", "run", tmp_path / "data.jsonl", "--out", tmp_path / "out.jsonl", *options)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert json.loads(row["answer"]).keys() == {"animal"} and 0 < row["fields"]["animal"]["doubt"] < 1
