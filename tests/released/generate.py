"""Writes `interface.json`, `expected.json` and `stored/`. Run it with the release on PYTHONPATH: see README.md."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import interface
import numpy as np
import torch
import transformers as hf
import usage
from PIL import Image

import uqkernels
from tests.support import tiny
from uqkernels import baselines

HERE = Path(__file__).resolve().parent
# The release's docs do not describe these: they are how its own modules built a batch and applied a calibration.
UNDOCUMENTED = {
    "uqkernels.baselines.Batch": (
        "",
        ".clock",
        ".config",
        ".device",
        ".generate",
        ".max_new_tokens",
        ".text",
        ".timed",
    ),
    "uqkernels.Calibration": (".adopt", ".resolve", ".risks", ".score"),
}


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


def write_calibrations(scratch):
    """Every other word is mostly a wrong answer, which the probe can learn from the hidden states and VAUQ cannot."""
    write_photos(scratch, 120)
    words = ("yes", "no", "cat", "dog", "red", "two")
    answers = [{"answer": words[n % 6], "correct": (n % 2 == 0) != (n % 11 == 0)} for n in range(120)]
    write_lines(f"{scratch}/q.jsonl", [{"image": f"{n}.png", "question": "What?", **x} for n, x in enumerate(answers)])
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


def described():
    names = interface.names()
    for owner, members in UNDOCUMENTED.items():
        for member in members:
            del names[owner + member]
    return {
        "names": names | {"uqkernels.baselines.Batch": None},
        "operators": interface.operators(),
        "options": interface.options(),
        "lists": {"routes": interface.routes("model"), "methods": [*baselines.METHODS, *baselines.GROUPS, "all"]},
    }


if __name__ == "__main__":
    assert HERE.parents[1] not in Path(uqkernels.__file__).resolve().parents, "this must import the release"
    shutil.rmtree(HERE / "stored", ignore_errors=True)
    (HERE / "stored").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(HERE / "stored"):
            write_stored(scratch)
        with contextlib.chdir(shutil.copytree(HERE / "stored", f"{scratch}/copy")):
            write_json(HERE / "expected.json", expected())
            write_json(HERE / "interface.json", described())
