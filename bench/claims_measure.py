"""The runs behind docs/claims-results.md: descriptions and short answers about COCO's photographs, with their claims.

    python -m bench.claims_measure DATA WORK [STAGE ...]

DATA holds images/, objects.jsonl and aokvqa.jsonl. Each stage keeps its claims and their signals under WORK, and
resumes. `bench/claims_figures.py` turns them into figures, so other weights can be tried without the model.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import uqkernels as uq
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.files import lines
from uqkernels.hf.engine.linear import few_row_products
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.images import read_image

SMALL, LARGER = "SmolVLM-256M-Instruct", "SmolVLM-500M-Instruct"
PROMPT, TOKENS, SHORT_TOKENS = "Describe this image in detail.", 256, 16
# Fixed before any result was seen. Signals and weights were chosen on the first 200 photos alone.
SEED, DEVELOPMENT, LARGER_PHOTOS = 0, 200, 150
BATCH = 16
ROWS = lines.LineFormat("bench", "id", lambda row: "claims" in row, 1)


def split(data: Path) -> tuple[list[str], list[str]]:
    """The names of the development photos, and of the test photos."""
    names = sorted(path.name for path in (data / "images").iterdir())
    random.Random(SEED).shuffle(names)
    return names[:DEVELOPMENT], names[DEVELOPMENT:]


def _answer(loaded: LoadedModel, images: Sequence[Any], questions: Sequence[str], tokens: int) -> list[uq.Answer]:
    with torch.inference_mode(), few_row_products(loaded.model):
        return uq.generate(
            loaded.model, loaded.prompts(images, questions), uq.VAUQConfig(replay="cached"),
            processor=loaded.processor, claims=True, max_new_tokens=tokens, do_sample=False,
            cache_implementation="static",
        )  # fmt: skip


def _row(name: str, image: str, answer: uq.Answer) -> lines.Row:
    claims = [claim.to_json(attention=True) for claim in answer.claims or ()]
    return {"id": name, "image": image, **answer.to_json(), "claims": claims}


def _fill(out: Path, names: Sequence[str], compute: Callable[[Sequence[str]], list[lines.Row]]) -> None:
    with lines.locked(out):
        done = {row["id"]: end for row, end in ROWS.scan(out)} if out.exists() else {}
        missing = [name for name in names if name not in done]
        with lines.appending(out, max(done.values(), default=0)) as write:
            for first in range(0, len(missing), BATCH):
                write(compute(missing[first : first + BATCH]))
                left = max(len(missing) - first - BATCH, 0)
                print(f"{time.strftime('%T')} {out.name}: {left} to go, {time.process_time():.0f} core-s", flush=True)


def descriptions(loaded: LoadedModel, data: Path, out: Path, photos: Sequence[str]) -> None:
    def compute(names: Sequence[str]) -> list[lines.Row]:
        images = [[read_image(data / "images" / name)] for name in names]
        return list(map(_row, names, names, _answer(loaded, images, [PROMPT] * len(names), TOKENS)))

    _fill(out, photos, compute)


def short_answers(loaded: LoadedModel, data: Path, out: Path) -> None:
    items = {item.id: item for name in ("objects", "aokvqa") for item in DataSet(str(data / f"{name}.jsonl"))}

    def compute(names: Sequence[str]) -> list[lines.Row]:
        asked = [items[name].load() for name in names]
        answers = _answer(loaded, [one.images for one in asked], [one.text for one in asked], SHORT_TOKENS)
        return [
            _row(name, items[name].images[0].name, answer)
            | {"kind": items[name].columns.get("kind", "choice"), "correct": is_correct(items[name], answer.text, None)}
            for name, answer in zip(names, answers, strict=True)
        ]

    _fill(out, list(items), compute)


def measure(data: Path, work: Path, stage: str) -> None:
    model = LARGER if stage == "larger" else SMALL
    loaded, (development, test) = load(f"HuggingFaceTB/{model}", device="cpu"), split(data)
    with FeatureStore(work / "features").attach(loaded.model):
        if stage == "short":
            short_answers(loaded, data, work / "short-answers.jsonl")
        else:
            photos = test[-LARGER_PHOTOS:] if stage == "larger" else test + development
            descriptions(loaded, data, work / f"{model}.jsonl", photos)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("stages", nargs="*", default=["descriptions", "larger", "short"])
    args = parser.parse_args()
    for one in args.stages:
        measure(args.data, args.work, one)
