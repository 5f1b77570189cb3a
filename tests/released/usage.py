"""What a user did with the release, by its public interface alone. Everything here runs in a copy of `stored/`."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import uqkernels as uq
from uqkernels import tlc
from uqkernels.cli import main

MODEL = "--model model --device cpu"
GRID = "--max-new-tokens 4 --layers 1:3 --mask-ratio 0.25 0.5 --replay exact cached --alpha 0.7"
RUN = f"run questions.jsonl {MODEL} {GRID} --out results.jsonl --methods perplexity eigenscore"
MORE_METHODS = ("svar", "contextual_lens", "vauq_knockout", "vauq_blank")
RUN_CALIBRATED = "run questions.jsonl --device cpu --limit 3 --calibration probe.json --out calibrated.jsonl"
RUN_WITH_FEATURES = f"run questions.jsonl {MODEL} {GRID} --limit 3 --features features --out fresh.jsonl"
CALIBRATIONS = ("vauq.json", "probe.json", "probe-cached.json")
TRAIN = (
    f"tlc train references.json {MODEL} --images photos --out estimator.safetensors --work work "
    "--width 4 --layers 1 --heads 2 --epochs 4 --batch-size 2"
)
CAPTION = (
    f"caption photos/0.png photos/1.png photos/2.png {MODEL} --out captions.jsonl "
    "--beams 3 --max-new-tokens 4 --length-penalty 2"
)
SECOND_CALIBRATIONS = {"second/reask.json": "--no-probe", "second/claims.json": "--unit claim"}
# By the file of JSON lines that each writes.
SECOND_LINES = {
    f"second/{name}.jsonl": f"{line} --out second/{name}.jsonl"
    for name, line in {
        "results": f"run questions.jsonl {MODEL} {GRID} --claims --methods eigenscore",
        "fields": f"run second/receipts.jsonl {MODEL} --max-new-tokens 12 --features second/features",
        "with-reask": "run questions.jsonl --device cpu --limit 3 --calibration second/reask.json",
        "with-claims": "run questions.jsonl --device cpu --limit 3 --calibration second/claims.json",
        "captions": CAPTION.replace(" --out captions.jsonl", ""),
    }.items()
}
SECOND_TRAIN = TRAIN.replace("estimator.safetensors --work work", "second/estimator.safetensors --work second/work")


def command(line):
    """Run `uqkernels LINE --json`, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*shlex.split(line), "--json"]) == 0, line
    return json.loads(printed.getvalue())


def rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def second_figures():
    """What `eval` makes of the second release's results, by answer and by claim."""
    found = {unit: command(f"eval second/results.jsonl --unit {unit}") for unit in ("answer", "claim")}
    return {unit: {name: x["auroc"] for name, x in figures["methods"].items()} for unit, figures in found.items()}


def _model_and_inputs():
    model = AutoModelForImageTextToText.from_pretrained("model", attn_implementation="uqkernels", dtype="float32")
    processor = AutoProcessor.from_pretrained("model")
    inputs = processor(text="user: <image>What? assistant:", images=[Image.open("photos/0.png")], return_tensors="pt")
    return model, processor, inputs


def risks(calibration):
    """The risks of a generated answer and of two given ones."""
    model, processor, inputs = _model_and_inputs()
    answers = uq.generate(model, inputs, max_new_tokens=4, calibration=calibration)
    for ids in processor.tokenizer(["yes", "no"]).input_ids:
        answers += uq.score(model, inputs, [ids], calibration=uq.Calibration.load(calibration))
    return [answer.risk for answer in answers]


def confidences():
    """TLC-L's confidence in each token of two captions."""
    model, processor, inputs = _model_and_inputs()
    config = uq.TLCConfig(confidence=tlc.Estimator.load("estimator.safetensors"))
    [captions] = uq.token_confidence(model, inputs, [processor.tokenizer(["a cat", "my dog"]).input_ids], config)
    return [caption.token_confidence for caption in captions]


def batch_contents():
    """What a user's own method finds in a `Batch` of two questions."""
    command(f"run questions.jsonl {MODEL} {GRID} --limit 2 --out own.jsonl --methods {__name__}:ReadsTheBatch")
    assert [row["scores"]["reads_the_batch"] for row in rows("own.jsonl")] == [0, 1]
    return json.loads(Path("batch.json").read_text())


class ReadsTheBatch:
    """Writes down everything that docs/baselines.md promised a method."""

    name = "reads_the_batch"

    def load(self, device):
        self.device = device

    def __call__(self, batch):
        def unpadded(per_token):
            return [row[: len(ids)] for row, ids in zip(per_token.tolist(), batch.token_ids, strict=True)]

        is_image, sums = batch.trace.prompt.is_image, batch.sums()
        hidden = is_image & (is_image.cumsum(1) % 3 == 0)
        seen = {
            "load(device)": self.device,
            "questions": [[q.images[0].size, q.text, q.boxes, q.seed] for q in batch.questions],
            "answers": batch.answers,
            "token_ids": batch.token_ids,
            "loaded.model": type(batch.loaded.model).__name__,
            "loaded.processor": type(batch.loaded.processor).__name__,
            "inputs()": batch.inputs()["input_ids"].tolist(),
            "trace.entropy": [batch.trace.entropy.shape, unpadded(batch.trace.entropy)],
            "trace.logprob": [batch.trace.logprob.shape, unpadded(batch.trace.logprob)],
            "mean(x)": batch.mean(batch.trace.entropy).tolist(),
            "sums().mass": [sums.mass.shape, sums.mass.sum(3).tolist(), sums.mass.sum((1, 2)).tolist()],
            "sums().states": [sums.states.shape, sums.states[..., :2].tolist()],
            "trace.prompt.is_image": is_image.to(torch.int).tolist(),
            "masked_entropy(hidden, exact)": [batch.masked_entropy(hidden, exact).tolist() for exact in (True, False)],
            "shared(key, compute)": [batch.shared("mine", lambda value=value: value) for value in (1, 2)],
        }
        Path("batch.json").write_text(json.dumps(seen))
        return range(len(batch.questions))
