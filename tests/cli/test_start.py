"""The commands start quickly because of what they leave unimported, so that is what these tests look at."""

import itertools
import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.evaluation.conftest import write_lines
from tests.evaluation.test_fit import made_up
from tests.support import tiny
from uqkernels import cli

ROOT = Path(__file__).parents[2]
PHOTO = ROOT / "examples/photos/chelsea.png"
MODEL_LIBRARIES = ["torch", "transformers"]
SLOW = [*MODEL_LIBRARIES, "sklearn", "scipy", "pyarrow", "datasets", "ray", "fastapi", "uvicorn", "openai"]
PROGRAM = """
import contextlib, io, json, os, shlex, sys
from uqkernels.cli import main
folder, unwanted, lines = json.loads(sys.argv[1])
os.chdir(folder)
for line in lines:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    print(json.dumps([status, text.getvalue()]))
    assert not sys.modules.keys() & unwanted, f"{line} imported {sys.modules.keys() & unwanted}"
"""


def run_without(unwanted, folder, lines):
    """Each command line's exit status and output, from a new process that must import none of `unwanted`."""
    arguments = json.dumps([str(folder), unwanted, lines])
    done = subprocess.run([sys.executable, "-c", PROGRAM, arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, map(json.loads, done.stdout.splitlines()), strict=True))


def test_help_imports_nothing_slow(tmp_path):
    lines = [f"{command} --help" for command in ("", *cli._COMMANDS, "tlc train", "tlc threshold")]
    for line, (status, text) in run_without(SLOW, tmp_path, lines).items():
        assert status == 0 and text.startswith("usage: uqkernels"), line


def test_a_missing_file_is_reported_before_anything_slow_is_imported(tmp_path):
    (tmp_path / "cat.png").write_bytes(PHOTO.read_bytes())
    write_lines(
        tmp_path / "data.jsonl", [{"image": "cat.png", "question": "?", "caption": "a", "negative_caption": "b"}]
    )
    write_lines(tmp_path / "lost.jsonl", [{"image": "gone.png", "question": "?"}])
    write_lines(tmp_path / "truth.json", [{"cat.png": ["cat"]}])
    coco = {"images": [{"id": 1, "file_name": "gone.png"}], "annotations": [{"image_id": 1, "caption": "a cat"}]}
    write_lines(tmp_path / "coco.json", [coco])
    lines = [
        "ask gone.png What?",
        "ask cat.png What? --calibration gone.json",
        "ask cat.png What? --model ./gone",
        "ask cat.png --schema gone.json",
        "ask gone.png --fields total --html page.html",
        "run gone.jsonl --out out.jsonl",
        "run gone.parquet --out out.jsonl",
        "run lost.jsonl --out out.jsonl",
        "run data.jsonl --out out.jsonl --calibration gone.json",
        "eval gone.jsonl",
        "fit data.jsonl gone.jsonl",
        "caption gone.png",
        "caption cat.png --concepts gone.txt",
        "caption cat.png --estimator gone.safetensors",
        "tlc train gone.json --out out.safetensors",
        "tlc train coco.json --out out.safetensors",
        "tlc threshold gone.png --truth truth.json",
        "tlc threshold cat.png --truth gone.json",
        "match gone.jsonl",
        "match lost.jsonl",
        "match data.jsonl --estimator gone.safetensors",
        "chair gone.jsonl --truth truth.json",
        "chair data.jsonl --truth gone.json",
        "chair data.jsonl --truth truth.json --references gone.json",
        "bench gone.png",
        "serve --calibration gone.json",
        "doctor --model ./gone",
    ]
    for line, (status, text) in run_without(SLOW, tmp_path, lines).items():
        assert status == 2 and "gone" in text and text.count("\n") == 1, (line, text)


def test_eval_fit_and_chair_import_no_model_library(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [row | {"columns": {}} for row in made_up(60, "vauq")])
    write_lines(tmp_path / "captions.jsonl", [{"image": "cat.png", "caption": "a cat and a dog"}])
    write_lines(tmp_path / "truth.json", [{"cat.png": ["cat"]}])
    lines = ["chair captions.jsonl --truth truth.json", "eval rows.jsonl --report r.html", "fit rows.jsonl --no-probe"]
    for line, (status, text) in run_without(MODEL_LIBRARIES, tmp_path, lines).items():
        assert status == 0, (line, text)


def test_ask_needs_only_the_required_packages(tmp_path):
    """`make demo` installs no extra, so hide every package that the required ones do not bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, queue = {"uqkernels"}, [(line, "") for line in project["dependencies"]]
    for line, extra in queue:
        wanted = Requirement(line)
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            needed.add(canonicalize_name(wanted.name))
            more = itertools.product(metadata.requires(wanted.name) or (), ["", *wanted.extras])
            queue += [one for one in more if one not in queue]
    owners = metadata.packages_distributions()
    hidden = [module for module, own in owners.items() if not needed & set(map(canonicalize_name, own))]
    hidden = [module for module in hidden if module not in sys.stdlib_module_names]
    assert {"pytest", "sklearn"} <= set(hidden)
    arguments = ["ask", str(PHOTO), "What?", "--model", tiny.save_llava(tmp_path), "--max-new-tokens", "2"]
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import uqkernels.__main__"
    done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "VAUQ" in done.stdout, done.stderr
