"""The figures of this folder's README for long descriptions, and for the check as a way to match captions.

    python -m bench.tlc.descriptions DATA WORK [--stages STAGE ...]

DATA holds COCO's captions.json, instances.json and images/, CHAIR's chair/synonyms.txt and SugarCrepe's pairs.jsonl.
The greedy descriptions come from `python -m bench.claims.measure DATA WORK descriptions`, which is to be run first.
Every stage keeps its rows in WORK, and resumes.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import timing
from uqkernels import tlc
from uqkernels.evaluation.captions import chair, matching
from uqkernels.evaluation.datasets.caption_data import Annotations
from uqkernels.evaluation.datasets.matching_data import read_cases
from uqkernels.files import lines
from uqkernels.files.images import read_image
from uqkernels.hf.models.captioner import Captioner
from uqkernels.hf.models.defaults import DEFAULT_MODEL, DESCRIPTION_INSTRUCTION
from uqkernels.hf.models.features import FeatureStore
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.text import alignment as text

# Fixed before any test photo was described. The first 200 photos of the shuffle are for development.
SEED, TEST = 0, slice(200, 350)
MATCHED_PHOTOS, BATCH, RESAMPLES = 100, 50, 2000
ROWS = lines.LineFormat("bench", "image", lambda row: "image" in row, 1)
GREEDY = f"{Path(DEFAULT_MODEL).name}.jsonl"


class Study:
    def __init__(self, data: Path, work: Path, photos: int | None) -> None:
        self.data, self.work = data, work
        names = sorted(path.name for path in (data / "images").iterdir())
        random.Random(SEED).shuffle(names)
        self.test = names[TEST][:photos]
        self.cases: dict[str, list[matching.Case]] = {}
        for case in read_cases(data / "pairs.jsonl").cases:
            self.cases.setdefault(case.measures["accuracy"][0][0].image.name, []).append(case)
        self.matched = [name for name in names if name in self.cases][:MATCHED_PHOTOS]

    def _rows(self, name: str) -> dict[str, lines.Row]:
        path = self.work / name
        return {row["image"]: row for row, _ in ROWS.scan(path)} if path.exists() else {}

    def _fill(self, name: str, photos: Sequence[str], compute: Callable[[Sequence[str]], list[lines.Row]]) -> None:
        out = self.work / name
        with lines.locked(out):
            done = {row["image"]: end for row, end in ROWS.scan(out)} if out.exists() else {}
            missing = [photo for photo in photos if photo not in done]
            with lines.appending(out, max(done.values(), default=0)) as write:
                for first in range(0, len(missing), BATCH):
                    start, batch = time.process_time(), missing[first : first + BATCH]
                    rows = compute(batch)
                    seconds = (time.process_time() - start) / len(batch)
                    write([{"image": photo, **row, "seconds": seconds} for photo, row in zip(batch, rows, strict=True)])
                    print(f"{name}: {len(missing) - first - len(batch)} to go, {seconds:.1f} core-s each", flush=True)

    def describe(self, captioner: Captioner, confidence: str, concepts: tlc.Concepts) -> None:
        config = tlc.TLCConfig(confidence=confidence, concepts=concepts)

        def compute(photos: Sequence[str]) -> list[lines.Row]:
            images = [[read_image(self.data / "images" / photo)] for photo in photos]
            inputs = captioner.loaded.prompts(images, [DESCRIPTION_INSTRUCTION] * len(photos))
            return list(
                map(_description_row, tlc.describe(captioner.model, inputs, config, tokenizer=captioner.processor))
            )

        self._fill(f"described-{confidence}.jsonl", self.test, compute)

    def match(self, captioner: Captioner) -> None:
        scorers = {
            "check": matching.check_scorer(captioner),
            "softmax": matching.tlc_scorer(captioner, tlc.TLCConfig()),
        }

        def one(cases: list[matching.Case]) -> lines.Row:
            scores = {name: matching.score_pairs(cases, scorer) for name, scorer in scorers.items()}
            right = {name: [matching.outcome(case, own)["accuracy"] for case in cases] for name, own in scores.items()}
            return {"kind": [case.kind for case in cases], **right}

        self._fill("matched.jsonl", self.matched, lambda photos: [one(self.cases[photo]) for photo in photos])

    def report(self, concepts: tlc.Concepts) -> None:
        annotations = Annotations.read([self.data / "instances.json", self.data / "captions.json"])
        truths = annotations.truth([annotations.find(file=photo) for photo in self.test], concepts)
        truth, greedy = dict(zip(self.test, truths, strict=True)), self._rows(GREEDY)
        methods = {
            "greedy": greedy,
            "deleted": {photo: {"text": _without_doubtful_sentences(row)} for photo, row in greedy.items()},
            "deleted_listed": {
                photo: {"text": _without_doubtful_sentences(row, concepts)} for photo, row in greedy.items()
            },
            **{name: self._rows(f"described-{name}.jsonl") for name in ("softmax", "doubt")},
        }
        figures: dict[str, Any] = {"model": DEFAULT_MODEL, "prompt": DESCRIPTION_INSTRUCTION}
        for rule in ("published", "nouns_only", "claims_only"):
            figures[rule] = {}
            for name, rows in methods.items():
                photos = [photo for photo in self.test if photo in rows]
                ours, theirs = (
                    np.array([_counts(own[photo]["text"], truth[photo], concepts, rule) for photo in photos])
                    for own in (rows, greedy)
                )
                figures[rule][name] = {"photos": len(photos), **_against_greedy(ours, theirs)}
        untouched = [photo for photo, row in methods["doubt"].items() if not row["rejected"]]
        same = sum(methods["doubt"][photo]["token_ids"] == greedy[photo]["token_ids"] for photo in untouched)
        figures["with_nothing_rejected"] = {"photos": len(untouched), "equal_to_greedy": same}
        figures["search"] = {name: _effort(list(methods[name].values())) for name in ("softmax", "doubt")}
        timing.save("tlc_descriptions", figures | {"matching": _matching(list(self._rows("matched.jsonl").values()))})


def bootstrap(images: int, statistic: Callable[[np.ndarray], dict[str, Any]]) -> dict[str, Any]:
    """Each figure with the ends of its 95% percentile interval, resampling images."""
    draws = [statistic(rows) for rows in np.random.default_rng(SEED).integers(images, size=(RESAMPLES, images))]
    return {
        name: [round(float(x), 3) for x in (value, *np.percentile([draw[name] for draw in draws], (2.5, 97.5)))]
        for name, value in statistic(np.arange(images)).items()
    }


def _description_row(description: tlc.Description) -> lines.Row:
    return {
        "text": description.text,
        "token_ids": description.token_ids,
        "accepted": description.accepted,
        "threshold": description.sentences[0].threshold,
        "drafts": [len(sentence.beams) for sentence in description.sentences],
        "rejected": [span.concept for own in description.sentences for spans in own.rejected for span in spans],
    }


def _without_doubtful_sentences(row: lines.Row, listed: tlc.Concepts | None = None) -> str:
    """A greedy description, less each sentence that has a doubtful object, or one that is also `listed`."""
    doubtful = [claim for claim in row["claims"] if claim["doubtful"] and claim["kind"] in ("object", "word")]
    starts = [claim["start"] for claim in doubtful if listed is None or listed.find(claim["text"])]
    kept = [(a, b) for a, b in text.sentences(row["text"]) if not any(a <= start < b for start in starts)]
    return "\n".join(row["text"][a:b] for a, b in kept)


def _counts(description: str, truth: set[str], concepts: tlc.Concepts, rule: str) -> list[int]:
    """Whether any object is invented; invented mentions; all mentions; real and invented categories; words."""
    words, named, invented = chair.tally(description, truth, concepts, nouns_only=rule == "nouns_only")
    if rule == "claims_only":  # this also leaves out what a sentence denies, as in "there are no people"
        claims = find_mentions(description, short=False)
        found = concepts.find(description)
        named = [one.concept for one in found if any(c.start < one.end and one.start < c.stop for c in claims)]
        invented = [concept for concept in named if concept not in truth]
    return [bool(invented), len(invented), len(named), len(truth.intersection(named)), len(set(invented)), words]


def _against_greedy(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    def statistic(rows: np.ndarray) -> dict[str, float]:
        now, before = ours[rows].mean(0), theirs[rows].mean(0)
        shares = 100 * now / before
        return {
            "chair_s": 100 * now[0], "chair_i": 100 * now[1] / now[2], "real": now[3], "invented": now[4],
            "words": now[5], "greedy_chair_s": 100 * before[0], "chair_s_share": shares[0], "real_share": shares[3],
            "invented_share": shares[4], "words_share": shares[5],
        }  # fmt: skip

    return bootstrap(len(ours), statistic)


def _effort(rows: Sequence[lines.Row]) -> dict[str, Any]:
    drafts = np.concatenate([row["drafts"] for row in rows])
    return {
        "threshold": rows[0]["threshold"],
        "sentences": len(drafts),
        "redrafted": int((drafts > 1).sum()),
        "drafts": int(drafts.sum()),
        "changed": sum(bool(row["rejected"]) for row in rows),
        "stopped_early": sum(not row["accepted"] for row in rows),
        "core_seconds": round(float(np.mean([row["seconds"] for row in rows])), 2),
    }


def _matching(rows: Sequence[lines.Row]) -> dict[str, Any]:
    def of_kind(kind: str | None) -> dict[str, Any]:
        pairs = (zip(row["kind"], row["check"], row["softmax"], strict=True) for row in rows)
        chosen = ([right for own, *right in photo if kind in (None, own)] for photo in pairs)
        by_photo = [np.array(own) for own in chosen if own]

        def statistic(drawn: np.ndarray) -> dict[str, float]:
            check, softmax = 100 * np.concatenate([by_photo[index] for index in drawn]).mean(0)
            return {"check": check, "softmax": softmax, "gain": check - softmax}

        return {"pairs": sum(map(len, by_photo)), "images": len(by_photo), **bootstrap(len(by_photo), statistic)}

    return {kind or "all": of_kind(kind) for kind in [*sorted({kind for row in rows for kind in row["kind"]}), None]}


def main() -> None:
    stages = ["doubt", "softmax", "match", "report"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--photos", type=int, help="describe only this many of the test photos")
    args = parser.parse_args()
    study, concepts = Study(args.data, args.work, args.photos), tlc.Concepts.load(args.data / "chair" / "synonyms.txt")
    for stage in args.stages:
        if stage == "report":
            study.report(concepts)
            continue
        captioner = Captioner.load(device="cpu")
        with FeatureStore(args.work / "features").attach(captioner.model), torch.inference_mode():
            study.match(captioner) if stage == "match" else study.describe(captioner, stage, concepts)


if __name__ == "__main__":
    main()
