"""Reads receipts with the real SmolVLM-256M, and stores every field's signals. `receipts_tables.py` does the rest.

    python -m bench.receipts_measure DATA WORK --resolution 512 1024 1536 --receipts 12
    python -m bench.receipts_measure DATA WORK --resolution 1536 --receipts 42

DATA holds receipt_fields.jsonl, whose rows have an `id`, an `image` and the true `fields`. WORK keeps the vision
features and one line for each receipt at each resolution, and a later call resumes from them.

Besides the product's own signals, each line has per-token values from which others can be tried without the model.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uqkernels.engine import planning
from uqkernels.engine.trace import Trace
from uqkernels.files.images import read_image
from uqkernels.hf.fuse.linear import few_row_products
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.fields.constraint import JsonConstraint
from uqkernels.scoring.fields.shape import Shape
from uqkernels.scoring.plan import ScoringPlan

SEED = 0  # fixed before any result was seen
SHAPE = Shape.of(["company", "date", "address", "total"])
TOKENS, BATCH, TILE = 160, 12, 64
ALONE = "What is the {} on this receipt? Copy it exactly as it is written."


def receipts(data: Path) -> list[dict[str, Any]]:
    rows = list(map(json.loads, (data / "receipt_fields.jsonl").read_text().splitlines()))
    random.Random(SEED).shuffle(rows)
    return [{**row, "place": place} for place, row in enumerate(rows)]


def measured(work: Path) -> list[dict[str, Any]]:
    path = work / "receipts.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def other_views(loaded: LoadedModel, trace: Trace, index: int, answer: Answer) -> dict[str, Any]:
    """The answer's log-probabilities with parts of the image hidden, and each value's when it is asked for alone."""
    layout, image = trace.layouts[index], trace.prompt.is_image[index].nonzero()[:, 0].tolist()
    hidden = {"no_image": image, "no_thumbnail": image[-TILE:], "no_tiles": image[:-TILE]}
    segments = {name: planning.replay(layout, answer.token_ids, own, exact=False) for name, own in hidden.items()}
    template = question_template(trace.anatomy, loaded.processor)
    assert template is not None
    for name, claim in answer.fields.items():
        asked, value = template.ask(ALONE.format(name)), template.reply(claim.text)
        segments[f"alone_{name}"] = planning.branch(layout, layout.image_end, asked, value)
    readings = trace.engine.run(list(segments.values()))
    return {name: own.logprob.tolist() for name, own in zip(segments, readings, strict=True)}


def read_batch(loaded: LoadedModel, images: Sequence[Any], every_view: bool) -> Iterator[dict[str, Any]]:
    model, inputs = loaded.model, loaded.prompts([[image] for image in images], [SHAPE.question()] * len(images))
    anatomy, likeliest = examine(model), []
    plan = ScoringPlan.make(anatomy, VAUQConfig(replay="cached"), processor=loaded.processor, claims=True)

    def keep_likeliest(_: Tensor, scores: Tensor) -> Tensor:
        likeliest.append(scores.log_softmax(1).topk(5))
        return scores

    recorder, processors = Recorder(model, anatomy, plan.spec), [keep_likeliest]
    with few_row_products(model), recorder.attached():
        constraint = JsonConstraint(model, loaded.processor, SHAPE)
        output = model.generate(**inputs, max_new_tokens=TOKENS, logits_processor=[*processors, constraint])
    trace = tracing.trace_generation(recorder, output)
    for index, answer in enumerate(plan.score(trace)):
        steps, pieces = likeliest[: len(answer.token_ids)], loaded.tokenizer.convert_ids_to_tokens
        yield {
            "text": answer.text,
            "tiles": len(answer.image_attention) // TILE,
            "fields": {name: claim.to_json(attention=True) for name, claim in answer.fields.items()},
            "tokens": pieces(answer.token_ids),
            **{x: getattr(answer, f"token_{x}") for x in ("logprob", "entropy", "masked_logprob", "masked_entropy")},
            "likeliest": [pieces(step.indices[index].tolist()) for step in steps],
            "likeliest_logprob": [step.values[index].tolist() for step in steps],
            **(other_views(loaded, trace, index, answer) if every_view else {}),
        }


def measure(loaded: LoadedModel, data: Path, work: Path, rows: list[dict[str, Any]]) -> None:
    """The store finds an image again only in a batch with no padding, so a batch has one count of tiles."""
    done = {row["id"] for row in measured(work) if row["resolution"] == loaded.resolution}
    images = {row["id"]: read_image(data / row["image"]) for row in rows if row["id"] not in done}
    tiles = {id: loaded.prompts([[image]], ["?"])["pixel_values"].shape[1] for id, image in images.items()}
    waiting = sorted((row for row in rows if row["id"] in images), key=lambda row: tiles[row["id"]])
    for count, alike in itertools.groupby(waiting, key=lambda row: tiles[row["id"]]):
        batch, started = list(alike), time.process_time()
        found = list(read_batch(loaded, [images[row["id"]] for row in batch], every_view=count > 1))
        with (work / "receipts.jsonl").open("a") as file:
            for row, own in zip(batch, found, strict=True):
                head = {"id": row["id"], "place": row["place"], "resolution": loaded.resolution}
                file.write(json.dumps({**head, **own}) + "\n")
        spent = time.process_time() - started
        print(f"{time.strftime('%X')} {loaded.resolution}: {len(batch)} receipts, {spent:.0f} core-seconds", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--resolution", type=int, nargs="+", required=True)
    parser.add_argument("--receipts", type=int, required=True, help="how many, in the shuffled order")
    parser.add_argument("--core-seconds", type=float, default=float("inf"), help="start no more receipts after this")
    args = parser.parse_args()
    loaded, rows = load(device="cpu", dtype="float32"), receipts(args.data)[: args.receipts]
    with torch.no_grad(), FeatureStore(args.work / "features").attach(loaded.model):
        for start, resolution in itertools.product(range(0, len(rows), BATCH), args.resolution):
            if time.process_time() < args.core_seconds:
                measure(replace(loaded, resolution=resolution), args.data, args.work, rows[start : start + BATCH])
    print(f"{time.process_time():.0f} core-seconds in all")


if __name__ == "__main__":
    main()
