"""`generate.py first` or `generate.py second` records a release, which must be on PYTHONPATH: see README.md."""

import contextlib
import importlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import interface
import numpy as np
import torch
import transformers as hf
import usage
from PIL import Image

import uqkernels
from uqkernels import baselines

HERE = Path(__file__).resolve().parent
RELEASE = Path(uqkernels.__file__).resolve().parents[1]
MADE_BY_USERS = ("VAUQConfig", "TLCConfig", "Parts", "Needs", "Estimator")  # the docs show no other constructor
UNNAMED = {"baselines", "ConfiguredModel", "Question", "Reranked", "TokenStats"}  # only their members are shown
# The docs have these words, but for something else.
OTHER_MEANING = re.compile(
    r"Batch\.(config|device|generate|max_new_tokens|needs|text)$|Calibration\.(doubt_weights|reask)$"
)


def write_json(path, tables):
    """One line for each entry of each table."""
    parts = (
        f"{json.dumps(name)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in table.items()) + "\n}"
        for name, table in tables.items()
    )
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_model():
    tiny = importlib.import_module("tests.tiny")  # the release's own
    tiny.save_llava("model")
    processor = hf.AutoProcessor.from_pretrained("model")
    processor.image_processor.do_normalize, processor.image_processor.rescale_factor = False, 1 / 128
    processor.save_pretrained("model")
    config = tiny.CONFIGS["llava"]()
    text = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config.text_config.update(text | {"head_dim": 8})
    config.vision_config.update({"hidden_size": 8, "intermediate_size": 8})
    torch.manual_seed(0)
    tiny.randomise(hf.AutoModelForImageTextToText.from_config(config)).half().save_pretrained("model")


def write_photos(folder, count):
    Path(folder).mkdir(exist_ok=True)
    for seed in range(count):
        blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(blocks.repeat(8, 0).repeat(8, 1)).save(f"{folder}/{seed}.png")


def write_questions(scratch):
    """Every other word is mostly a wrong answer, which the probe can learn from the hidden states and VAUQ cannot."""
    write_photos(scratch, 120)
    words = ("yes", "no", "cat", "dog", "red", "two")
    answers = [{"answer": words[n % 6], "correct": (n % 2 == 0) != (n % 11 == 0)} for n in range(120)]
    write_lines(f"{scratch}/q.jsonl", [{"image": f"{n}.png", "question": "What?", **x} for n, x in enumerate(answers)])


def write_calibrations(scratch):
    write_questions(scratch)
    usage.command(f"run {scratch}/q.jsonl {usage.MODEL} {usage.GRID} --out {scratch}/r.jsonl")
    for name, options in zip(usage.CALIBRATIONS, ("--no-probe", "", "--replay cached"), strict=True):
        fitted = usage.command(f"fit {scratch}/r.jsonl --out {name} --max-error 0.4 {options}")
        assert (fitted["state_layer"] is not None) == name.startswith("probe")


def write_stored(scratch):
    write_model()
    write_photos("photos", 12)
    questions = [
        {"id": f"q{n}", "image": f"photos/{n % 12}.png", "question": "What" + "?" * (n % 5)} for n in range(24)
    ]
    questions[0]["boxes"] = [[4, 4, 16, 16]]
    questions[3]["image"] = "photos/absent.png"
    for n in range(4, 24):  # 20 labels, of which 5 are wrong: the fewest that `eval` gives figures for
        questions[n] |= {"answer": ("yes", "no", "a cat")[n % 3], "correct": n > 8}
    write_lines("questions.jsonl", questions)
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(2)]
    captions = [{"image_id": n, "caption": text} for n in range(2) for text in ("a cat", "a cup")]
    write_lines("references.json", [{"images": images, "annotations": captions}])

    write_calibrations(scratch)
    for line in (usage.RUN, usage.RUN_CALIBRATED, usage.RUN_WITH_FEATURES, usage.TRAIN, usage.CAPTION):
        usage.command(line)
    for leftover in (Path("fresh.jsonl"), *Path().glob(".*.lock")):
        leftover.unlink()


def expected():
    evaluated = usage.command("eval results.jsonl")["methods"]
    usage.command(f"{usage.RUN} {' '.join(usage.MORE_METHODS)}")
    scored = [row["scores"] for row in usage.rows("results.jsonl") if "scores" in row]
    return {
        "versions": {"torch": torch.__version__, "transformers": hf.__version__},
        "auroc": {name: figures["auroc"] for name, figures in evaluated.items()},
        "more methods": {name: [scores[name] for scores in scored] for name in usage.MORE_METHODS},
        "risks": {name: usage.risks(name) for name in usage.CALIBRATIONS},
        "tlc": {"confidences": usage.confidences(), "training": usage.command(usage.TRAIN)},
        "batch": usage.batch_contents(),
    }


def documented():
    """The part of the release's interface that its docs show."""
    docs = "".join(page.read_text() for page in (RELEASE / "README.md", *RELEASE.glob("docs/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))
    words = set(re.findall(r"--[\w-]+|\w+", code))
    names = {}
    for path, parameters in interface.names().items():
        if set(re.findall(r"\w+", path.partition(" is a ")[0])[1:]) - UNNAMED <= words and not OTHER_MEANING.search(
            path
        ):
            last = path.rpartition(".")[2]
            names[path] = None if last[0].isupper() and last not in MADE_BY_USERS else parameters
    return {
        "names": names,
        "operators": {name: None for name in interface.operators() if name.partition("::")[2] in words},
        "options": {name: x for name, x in interface.options().items() if "#" in name or name.split()[-1] in words},
        "lists": {"routes": interface.routes("model"), "methods": [*baselines.METHODS, *baselines.GROUPS, "all"]},
    }


def first(scratch):
    shutil.rmtree(HERE / "stored", ignore_errors=True)
    (HERE / "stored").mkdir()
    with contextlib.chdir(HERE / "stored"):
        write_stored(scratch)
    with contextlib.chdir(shutil.copytree(HERE / "stored", f"{scratch}/copy")):
        write_json(HERE / "expected.json", expected())


def second(scratch):
    """Its files go to `stored/second/`, and share the first release's model, photos and questions."""
    with contextlib.chdir(HERE / "stored"):
        shutil.rmtree("second", ignore_errors=True)
        Path("second").mkdir()
        write_lines(
            "second/receipts.jsonl", [{"image": f"../photos/{n}.png", "fields": {"No.": "1"}} for n in range(3)]
        )
        write_questions(scratch)
        usage.command(f"run {scratch}/q.jsonl {usage.MODEL} {usage.GRID} --claims --out {scratch}/r.jsonl")
        for name, options in usage.SECOND_CALIBRATIONS.items():
            assert usage.command(f"fit {scratch}/r.jsonl --out {name} --max-error 0.4 {options}")["version"] == 2
        for line in (*usage.SECOND_LINES.values(), usage.SECOND_TRAIN):
            usage.command(line)
        for leftover in Path().glob("**/.*.lock"):
            leftover.unlink()
        write_json(Path("second/expected.json"), {"eval": usage.second_figures()})
        write_json(HERE / "interface.json", documented())


if __name__ == "__main__":
    assert HERE.parents[1] != RELEASE, "this must import the release"
    with tempfile.TemporaryDirectory() as folder:
        {"first": first, "second": second}[sys.argv[1]](folder)
