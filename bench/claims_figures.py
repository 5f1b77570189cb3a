"""Turns what `bench/claims_measure.py` stored into `bench/results/claims.json`, which `make docs` draws.

    python -m bench.claims_figures DATA WORK

Doubts are worked out here from the stored signals, with the weights that the package now has.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import claims_measure as measured
from bench.claims_truth import GRID, PIXELS, Named, Truth, cells
from bench.timing import RESULTS
from uqkernels.claims import doubt, heat
from uqkernels.claims.claim import Claim
from uqkernels.evaluation.analysis import metrics
from uqkernels.text import words

Row = dict[str, Any]
# Each signal alone, with the sign that makes a higher value more likely wrong.
SIGNALS = {"entropy": 1, "logprob": -1, "image_information": -1, "attention": -1, "lens": -1, "check": -1}
RESAMPLES = 2000


def _judged(rows: Sequence[Row]) -> list[Row]:
    return [{**row, "claims": [vars(doubt.DEFAULT.judge(Claim(**claim))) for claim in row["claims"]]} for row in rows]


def _auroc(wrong: np.ndarray, scores: np.ndarray, images: np.ndarray, baseline: np.ndarray) -> Row:
    """In percent, each as a value and its 95% interval by image."""
    own, other = (metrics.resampled_auroc(wrong, x, images) for x in (scores, baseline))
    value = metrics.auroc(wrong, scores)
    figures = {"auroc": (value, own), "gain": (value - metrics.auroc(wrong, baseline), own - other)}
    return {
        name: [round(100 * x, 1) for x in (at, *metrics.interval(spread))] for name, (at, spread) in figures.items()
    }


def _share(hits: Sequence[float], totals: Sequence[float], images: Sequence[str]) -> list[float]:
    member = np.unique(images, return_inverse=True)[1]
    above, below = np.bincount(member, hits), np.bincount(member, totals)
    draws = np.random.default_rng(0).multinomial(len(above), np.full(len(above), 1 / len(above)), RESAMPLES)
    return [round(100 * x, 1) for x in (above.sum() / below.sum(), *metrics.interval(draws @ above / (draws @ below)))]


def _rate(named: Sequence[Named], holds: Callable[[Any], Any]) -> list[float]:
    return _share([bool(holds(one)) for one in named], [1] * len(named), [one.image for one in named])


def invented_objects(rows: Sequence[Row], truth: Truth) -> Row:
    """Over the first mentions that are claims. `all_mentions` also counts the others, as never doubted."""
    every = [one for row in rows for one in truth.named(row)]
    named = [one for one in every if one.claim is not None and one.claim["kind"] == "object"]
    wrong, images = np.array([one.invented for one in named]), np.array([one.image for one in named])
    scores = {name: sign * np.array([one.claim["signals"][name] for one in named]) for name, sign in SIGNALS.items()}
    scores["position"] = np.array([one.start for one in named])
    scores["doubt"] = np.array([one.claim["doubt"] for one in named])
    doubts = np.array([one.claim["doubt"] if one.claim else 0.0 for one in every])
    all_mentions = _auroc(
        np.array([one.invented for one in every]), doubts, np.array([one.image for one in every]), doubts
    )
    marked = [sum(len(words(claim["text"])) for claim in row["claims"] if claim["doubtful"]) for row in rows]
    return {
        "photos": len(rows),
        "mentions": len(named),
        "invented": int(wrong.sum()),
        "not_claims": [len(every) - len(named), sum(one.invented for one in every) - int(wrong.sum())],
        "signals": {name: _auroc(wrong, values, images, scores["entropy"]) for name, values in scores.items()},
        "all_mentions": all_mentions["auroc"],
        "caught": _rate([one for one in named if one.invented], lambda one: one.claim["doubtful"]),
        "flagged": _rate([one for one in named if not one.invented], lambda one: one.claim["doubtful"]),
        "words_marked": _share(marked, [len(words(row["text"])) for row in rows], [row["image"] for row in rows]),
    }


def heat_maps(rows: Sequence[Row], truth: Truth) -> Row:
    edges = np.linspace(0, 1, GRID + 1)
    boxes = np.array([[x, y, x + 1 / GRID, y + 1 / GRID] for y in edges[:-1] for x in edges[:-1]])
    found = []
    for one in (one for row in rows for one in truth.named(row)):
        if one.claim is not None and (mask := truth.mask(one)) is not None:
            peak = heat.heat_map(boxes, one.claim["image_attention"], (PIXELS, PIXELS)).argmax()
            y, x = np.unravel_index(peak, mask.shape)
            touched = cells(mask)[0]
            cell = touched[y * GRID // PIXELS * GRID + x * GRID // PIXELS]
            found.append((one.image, cell, touched.mean(), mask[y, x], mask.mean()))
    images, *columns = zip(*found, strict=True)
    names = ("cell", "cell_chance", "pixel", "pixel_chance")
    return {
        "objects": len(images),
        **{name: _share(x, [1] * len(x), images) for name, x in zip(names, columns, strict=True)},
    }


def short_answers(rows: Sequence[Row]) -> Row:
    wrong, images = np.array([not row["correct"] for row in rows]), np.array([row["image"] for row in rows])
    entropy = np.array([row["entropy"] for row in rows])
    doubts = np.array([doubt.overall([Claim(**one) for one in row["claims"]], row["token_logprob"]) for row in rows])
    return {
        "questions": len(rows),
        "entropy": _auroc(wrong, entropy, images, entropy)["auroc"],
        **_auroc(wrong, doubts, images, entropy),
    }


def figures(data: Path, work: Path) -> Row:
    truth, test = Truth(data), set(measured.split(data)[1])
    small, larger = (list(measured.ROWS.read(work / f"{name}.jsonl")) for name in (measured.SMALL, measured.LARGER))
    held_out = [row for row in small if row["image"] in test]
    short = _judged(list(measured.ROWS.read(work / "short-answers.jsonl")))
    kinds = {kind: [row for row in short if row["kind"] == kind] for kind in sorted({row["kind"] for row in short})}
    groups = {"all": short, "test photos": [row for row in short if row["image"] in test], **kinds}
    return {
        "objects": {
            "256M, test photos": invented_objects(_judged(held_out), truth),
            "256M, all photos": invented_objects(_judged(small), truth),
            "500M": invented_objects(_judged(larger), truth),
        },
        "heat": {
            "256M, test photos, fitted heads": heat_maps(held_out, truth),
            "500M, nothing fitted": heat_maps(larger, truth),
        },
        "short": {name: short_answers(rows) for name, rows in groups.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    (RESULTS / "claims.json").write_text(json.dumps(figures(args.data, args.work)) + "\n")
