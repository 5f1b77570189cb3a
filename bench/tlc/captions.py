"""The figures of this folder's README for short captions: TLC on the real SmolVLM-256M.

    python -m bench.tlc.captions DATA WORK

DATA holds COCO's captions.json, instances.json and images/, CHAIR's chair/synonyms.txt, SugarCrepe's
pairs.jsonl, and objects.jsonl, whose `image` fields name the varied scenes that are captioned. Every stage
keeps its results in WORK and resumes from them.
"""

import argparse
import json
import math
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from transformers import AutoTokenizer

from bench import timing
from bench.tlc import tables as tlc_tables
from uqkernels import tlc
from uqkernels.evaluation.captions import chair, matching
from uqkernels.evaluation.datasets.caption_data import Annotations
from uqkernels.evaluation.datasets.matching_data import read_cases
from uqkernels.files.images import read_image
from uqkernels.files.records import read_fields
from uqkernels.hf.branches import beams
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.models.captioner import Captioner
from uqkernels.hf.models.defaults import CAPTION_INSTRUCTION
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import DEFAULT_MODEL
from uqkernels.tlc.captioning import rerank
from uqkernels.tlc.config import ALGEBRAIC
from uqkernels.tlc.items import TrainingItems
from uqkernels.tlc.training import Recipe, train

# All fixed before any result was seen.
SEED, TEST, VALIDATION = 0, 100, 50
BEAMS, TOKENS, BATCH = 25, 20, 5
ITEMS, RECIPE = 5000, Recipe(width=64, layers=2)
PRECISIONS = (0.99, 0.95)  # the paper's, and one that so few objects can tell from 1
RESAMPLES = 2000


class Study:
    def __init__(self, data: Path, work: Path, seconds: float) -> None:
        self.data, self.work, self.deadline = data, work, time.monotonic() + seconds
        scenes = sorted({Path(row.text("image")).name for row in read_fields(data / "objects.jsonl", "image")})
        random.Random(SEED).shuffle(scenes)
        self.held_out = scenes[: TEST + VALIDATION]  # the test images first
        self.annotations = Annotations.read([data / "instances.json", data / "captions.json"])
        self.concepts = tlc.Concepts.load(data / "chair" / "synonyms.txt")
        self.cases = read_cases(data / "pairs.jsonl").cases
        work.mkdir(parents=True, exist_ok=True)

    def progress(self, items: Sequence[Any], description: str) -> Iterator[Any]:
        print(f"{description}: {len(items)} to go", flush=True)
        for item in items:
            if time.monotonic() > self.deadline:
                sys.exit(3)
            yield item

    def _each_missing(self, name: str, keys: Iterable[int], compute: Callable[[int], Any]) -> None:
        for key in self.progress([key for key in keys if not (self.work / f"{name}-{key}.pt").exists()], name):
            torch.save(compute(key), self.work / f"{name}.partial")
            (self.work / f"{name}.partial").replace(self.work / f"{name}-{key}.pt")

    def search(self, captioner: Captioner) -> None:
        """One search serves every confidence, so that all choose among the same beams."""

        def compute(start: int) -> dict[str, Any]:
            images = [read_image(self.data / "images" / name) for name in self.held_out[start : start + BATCH]]
            prompts = SharedPrompts(captioner.model, captioner.inputs(images), TOKENS, features=True)
            kept = {name: getattr(prompts, name) for name in ("features", "feature_mask", "ends", "opener")}
            return {"prompts": kept, "found": asdict(beams.search(prompts, BEAMS, states=True))}

        self._each_missing("search", range(0, len(self.held_out), BATCH), compute)

    def items(self, captioner: Captioner) -> None:
        """From the images of the pairs that are not held out: the vision tower reads those anyway."""
        names = {image.name for image in matching.by_image(self.cases)} - set(self.held_out)
        examples = [one for one in self.annotations.examples(self.data / "images") if one.name in names]
        examples.sort(key=lambda one: one.name)
        TrainingItems.build(captioner, examples, self.work / "items", ITEMS, SEED, self.progress)

    def train(self) -> None:
        items = TrainingItems(self.work / "items")
        estimator, losses = train(items, RECIPE, progress=self.progress)
        estimator.save(self.work / "estimator.safetensors")
        labels = [item.label for own in items.by_image for item in own]
        summary = {"images": len(items.by_image), "items": len(labels), "correct": sum(labels), "steps": len(losses)}
        losses_at = {"first_loss": losses[0], "last_loss": float(np.mean(losses[-10:]))}
        (self.work / "training.json").write_text(json.dumps(summary | losses_at))

    def _case_groups(self) -> list[list[matching.Case]]:
        images = sorted(matching.by_image(self.cases))
        return [[case for case in self.cases if _image(case) in images[at : at + 5]] for at in range(0, len(images), 5)]

    def match(self, captioner: Captioner) -> None:
        groups, scorer = self._case_groups(), matching.tlc_scorer(captioner, tlc.TLCConfig())

        def compute(index: int) -> list[list[bool]]:
            both = [matching.score_pairs(groups[index], scorer, blank) for blank in (False, True)]
            return [[matching.outcome(case, scores)["accuracy"] for scores in both] for case in groups[index]]

        self._each_missing("match", range(len(groups)), compute)

    def measure(self) -> None:
        (self.work / "captioning.json").write_text(json.dumps(self._captioning()))

    def report(self) -> None:
        figures = {
            "model": DEFAULT_MODEL,
            "prompt": CAPTION_INSTRUCTION,
            "images": {"test": TEST, "validation": VALIDATION},
            "estimator": json.loads((self.work / "training.json").read_text()) | {"recipe": asdict(RECIPE)},
            **json.loads((self.work / "captioning.json").read_text()),
            "matching": self._matching(),
        }
        timing.save("tlc", figures | {"pairs_in_all": len(self.cases)})
        tlc_tables.main()

    def _captioning(self) -> dict[str, Any]:
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        stored = [torch.load(self.work / f"search-{start}.pt") for start in range(0, len(self.held_out), BATCH)]
        searches = [(SimpleNamespace(**one["prompts"]), beams.Continuations(**one["found"])) for one in stored]
        ids = [self.annotations.find(file=name) for name in self.held_out]
        truths = self.annotations.truth(ids, self.concepts)

        def ranked(config: tlc.TLCConfig, count: int) -> list[tlc.Reranking]:
            return [one for search in searches[: count // BATCH] for one in rerank(*search, config, tokenizer)]

        def mentions(results: list[tlc.Reranking], depth: int) -> list[np.ndarray]:
            """For each image, a row for each mention in its first beams: the confidence, and whether it is there."""
            return [
                np.array([(s.confidence, s.concept in truth) for b in one.beams[:depth] for s in b.spans]).reshape(
                    -1, 2
                )
                for one, truth in zip(results, truths, strict=True)
            ]

        def measures(captions: list[tlc.Caption], top: list[tlc.Caption]) -> dict[str, Any]:
            ours, theirs = (
                [chair.tally(one.text or "", truth, self.concepts) for one, truth in zip(own, truths, strict=False)]
                for own in (captions, top)
            )

            def statistic(rows: np.ndarray) -> dict[str, Any]:
                now, before = (chair.chair([tallies[row] for row in rows]) for tallies in (ours, theirs))
                changes = {f"{name}_change": (now[name] or 0) - (before[name] or 0) for name in now}
                return now | changes

            references = [self.annotations.references[image] for image in ids[:TEST]]
            return bootstrap(TEST, statistic) | {
                "changed": sum(a.token_ids != b.token_ids for a, b in zip(captions, top, strict=True)),
                "cut_off": sum(len(one.token_ids) == len(one.token_confidence) for one in captions),
                "cider": chair.cider([one.text or "" for one in captions], references),
            }

        estimator = tlc.Estimator.load(self.work / "estimator.safetensors")
        captions: dict[str, Any] = {}
        found: dict[str, dict[str, list[np.ndarray]]] = {"top beam": {}, "all beams": {}}
        for name, confidence in {**{name: name for name in ALGEBRAIC}, "learned": estimator}.items():
            config = tlc.TLCConfig(confidence=confidence, concepts=self.concepts, nouns_only=False, threshold=-math.inf)
            results = ranked(config, len(self.held_out))
            found["top beam"][name], found["all beams"][name] = (mentions(results, n)[:TEST] for n in (1, BEAMS))
            top = [one.beams[0] for one in results[:TEST]]
            if not captions:
                captions["top beam"] = measures(top, top)
            for precision in PRECISIONS if name in ("softmax", "learned") else ():
                fit = tlc.fit_threshold(*np.concatenate(mentions(results, 1)[TEST:]).T, precision)
                chosen = ranked(replace(config, threshold=fit.value), TEST)
                captions[f"{name} at {precision}"] = {
                    "threshold": asdict(fit),
                    "none_passed": sum(not one.accepted for one in chosen),
                    **measures([one.beams[one.index] for one in chosen], top),
                }
        return {"captions": captions, "precision_recall_area": {key: _areas(own) for key, own in found.items()}}

    def _matching(self) -> dict[str, Any]:
        """Of the images matched so far, in the order of their ids."""
        groups = self._case_groups()[: len(list(self.work.glob("match-*.pt")))]
        cases = [case for group in groups for case in group]
        right = np.concatenate([torch.load(self.work / f"match-{index}.pt") for index in range(len(groups))])

        def of_kind(kind: str | None) -> dict[str, Any]:
            chosen = [(_image(case), row) for case, row in zip(cases, right, strict=True) if kind in (None, case.kind)]
            images = sorted({image for image, _ in chosen})
            by_image = [np.array([row for own, row in chosen if own == image]) for image in images]

            def statistic(rows: np.ndarray) -> dict[str, float]:
                seen, blank = 100 * np.concatenate([by_image[row] for row in rows]).mean(0)
                return {"image": seen, "blank": blank, "gain": seen - blank}

            return {"pairs": len(chosen), "images": len(images), **bootstrap(len(images), statistic)}

        return {kind or "all": of_kind(kind) for kind in [*sorted({case.kind or "" for case in cases}), None]}


def _image(case: matching.Case) -> Path:
    return case.measures["accuracy"][0][0].image


def bootstrap(images: int, statistic: Callable[[np.ndarray], dict[str, Any]]) -> dict[str, Any]:
    """Each figure with the ends of its 95% percentile interval, resampling images."""
    draws = [statistic(rows) for rows in np.random.default_rng(SEED).integers(images, size=(RESAMPLES, images))]
    return {
        name: [round(float(x), 3) for x in (value, *np.percentile([draw[name] for draw in draws], (2.5, 97.5)))]
        for name, value in statistic(np.arange(images)).items()
    }


def _areas(mentions: dict[str, list[np.ndarray]]) -> dict[str, Any]:
    """Average precision for the objects that are there. Chance is their share."""
    tables = {name: np.concatenate(own) for name, own in mentions.items()}
    there = tables["softmax"][:, 1]
    owner = np.repeat(np.arange(TEST), [len(own) for own in mentions["softmax"]])

    def statistic(rows: np.ndarray) -> dict[str, float]:
        weight = np.bincount(rows, minlength=TEST)[owner]
        areas = {
            name: 100 * average_precision_score(there, x[:, 0], sample_weight=weight) for name, x in tables.items()
        }
        chance = 100 * np.average(there, weights=weight)
        return {"chance": chance, **areas, **{f"{name}_over_chance": area - chance for name, area in areas.items()}}

    return {"mentions": len(there), "invented": int((there == 0).sum()), **bootstrap(TEST, statistic)}


def main() -> None:
    stages = ["search", "items", "train", "measure", "match", "report"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--features", type=Path, help="the store of vision features (default: WORK/features)")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long, with exit status 3")
    args = parser.parse_args()
    study = Study(args.data, args.work, args.seconds)
    for stage in args.stages:
        if stage in ("train", "measure", "report"):
            getattr(study, stage)()
            continue
        captioner = Captioner.load(device="cpu")
        with FeatureStore(args.features or args.work / "features").attach(captioner.model):
            getattr(study, stage)(captioner)


if __name__ == "__main__":
    main()
