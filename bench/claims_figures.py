"""Turns what `bench/claims_measure.py` stored into `bench/results/claims.json`, which `make docs` draws.

    python -m bench.claims_figures DATA WORK

Doubts are worked out here from the stored signals, with the weights that the package now has. A section whose stage
is not in WORK stays as it is.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import claims_finder, claims_labelled
from bench.claims_data import LARGER, ROWS, SMALL, Row, command_line, split
from bench.claims_foreign import foreign_texts
from bench.claims_intervals import auroc, rate, share
from bench.claims_truth import GRID, PIXELS, Named, Truth, cells
from bench.timing import RESULTS
from uqkernels.evaluation.analysis import unlabelled_fitting
from uqkernels.scoring.claims import doubt
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.text.alignment import words
from uqkernels.view import heat

# Each signal alone, with the sign that makes a higher value more likely wrong.
SIGNALS = {"entropy": 1, "logprob": -1, "image_information": -1, "attention": -1, "lens": -1, "check": -1}


def _judged(rows: Sequence[Row], judge: Callable[[Claim], Claim] = doubt.DEFAULT.judge) -> list[Row]:
    return [{**row, "claims": [vars(judge(Claim(**claim))) for claim in row["claims"]]} for row in rows]


def _rate(named: Sequence[Named], holds: Callable[[Any], Any]) -> list[float]:
    return share([bool(holds(one)) for one in named], [1] * len(named), [one.image for one in named])


def invented_objects(rows: Sequence[Row], truth: Truth) -> Row:
    """Over the first mentions that are claims. `all_mentions` also counts the others, as never doubted."""
    every = [one for row in rows for one in truth.named(row)]
    named = [one for one in every if one.claim is not None and one.claim["kind"] == "object"]
    wrong, images = np.array([one.invented for one in named]), np.array([one.image for one in named])
    scores = {name: sign * np.array([one.claim["signals"][name] for one in named]) for name, sign in SIGNALS.items()}
    scores["position"] = np.array([one.start for one in named])
    scores["doubt"] = np.array([one.claim["doubt"] for one in named])
    doubts = np.array([one.claim["doubt"] if one.claim else 0.0 for one in every])
    all_mentions = auroc(
        np.array([one.invented for one in every]), doubts, np.array([one.image for one in every]), doubts
    )
    marked = [sum(len(words(claim["text"])) for claim in row["claims"] if claim["doubtful"]) for row in rows]
    return {
        "photos": len(rows),
        "mentions": len(named),
        "invented": int(wrong.sum()),
        "not_claims": [len(every) - len(named), sum(one.invented for one in every) - int(wrong.sum())],
        "signals": {name: auroc(wrong, values, images, scores["entropy"]) for name, values in scores.items()},
        "all_mentions": all_mentions["auroc"],
        "caught": _rate([one for one in named if one.invented], lambda one: one.claim["doubtful"]),
        "flagged": _rate([one for one in named if not one.invented], lambda one: one.claim["doubtful"]),
        "words_marked": share(marked, [len(words(row["text"])) for row in rows], [row["image"] for row in rows]),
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
        **{name: share(x, [1] * len(x), images) for name, x in zip(names, columns, strict=True)},
    }


def short_answers(rows: Sequence[Row]) -> Row:
    wrong, images = np.array([not row["correct"] for row in rows]), np.array([row["image"] for row in rows])
    entropy = np.array([row["entropy"] for row in rows])
    doubts = np.array([doubt.overall([Claim(**one) for one in row["claims"]], row["token_logprob"]) for row in rows])
    return {
        "questions": len(rows),
        "entropy": auroc(wrong, entropy, images, entropy)["auroc"],
        **auroc(wrong, doubts, images, entropy),
    }


def _caught(rows: Sequence[Row], truth: Truth) -> Row:
    """`invented_objects` in brief, with the share caught at the cut-off that flags 7% of the real ones."""
    named = [one for row in rows for one in truth.named(row) if one.claim and one.claim["kind"] == "object"]
    cut_off = np.quantile([one.claim["doubt"] for one in named if not one.invented], 0.93)
    found = invented_objects(rows, truth)
    at_seven = _rate([one for one in named if one.invented], lambda one: one.claim["doubt"] > cut_off)
    brief = {name: found[name] for name in ("photos", "mentions", "invented", "caught", "flagged")}
    return brief | {"auroc": found["signals"]["doubt"]["auroc"], "at_seven": at_seven}


def _with_signals(rows: Sequence[Row], change: Callable[[Row, Row], Row]) -> list[Row]:
    return [row | {"claims": [own | {"signals": change(row, own)} for own in row["claims"]]} for row in rows]


def _without_lens(rows: Sequence[Row]) -> list[Row]:
    judged = _judged(_with_signals(rows, lambda _, own: {x: y for x, y in own["signals"].items() if "lens" not in x}))
    stored = {(row["id"], own["start"]): own["signals"] for row in rows for own in row["claims"]}
    return _with_signals(judged, lambda row, own: stored[row["id"], own["start"]])


def _without_labels(rows: Sequence[Row]) -> list[Row]:
    """Each half of the photos is judged by the rule that `fit --no-labels` makes of the other half."""
    found = []
    for half, other in ((rows[::2], rows[1::2]), (rows[1::2], rows[::2])):
        rule = unlabelled_fitting.rescaled([own for row in other for own in unlabelled_fitting.own_objects(row)])
        found += _judged(half, doubt.DoubtWeights("", {**doubt.DEFAULT.rules, "object": [rule]}).judge)
    return found


def _still_found(row: Row) -> Row:
    """Without any stored claim that the package no longer makes."""
    found = {(own.start, own.kind) for own in find_mentions(row["text"])}
    claims = (own for own in row["claims"] if (own["start"], own["kind"]) in found)
    return row | {"claims": [own for own in claims if doubt.DEFAULT.rule(Claim(**own))]}


def figures(data: Path, work: Path, every_photo: bool) -> Row:
    truth, test = Truth(data), split(data, every_photo)[1]

    def stored(name: str) -> list[Row]:
        return list(ROWS.read(path)) if (path := work / f"{name}.jsonl").exists() else []

    def tested(name: str) -> list[Row]:
        return [row for row in stored(name) if row["image"] in test]

    small, larger = list(map(_still_found, tested(SMALL))), list(map(_still_found, tested(LARGER)))
    found: Row = {"finder": claims_finder.figures()}
    if every_photo:
        short = _judged(stored("short-answers"))
        kinds = {kind: [x for x in short if x["kind"] == kind] for kind in sorted({x["kind"] for x in short})}
        groups = {"all": short, "test photos": [row for row in short if row["image"] in test], **kinds}
        runs = {"256M, test photos": small, "256M, all photos": stored(SMALL), "500M": larger}
        return {
            "objects": {name: invented_objects(_judged(rows), truth) for name, rows in runs.items()},
            "heat": {
                "256M, test photos, fitted heads": heat_maps(small, truth),
                "500M, nothing fitted": heat_maps(larger, truth),
            },
            "short": {name: short_answers(rows) for name, rows in groups.items()},
        }
    runs = {"256M": _judged(small), "256M, without the lens, as in vLLM": _without_lens(small)}
    if looks := {row["id"]: {at: {"second_look": x} for at, x in row["odds"]} for row in tested("second-look")}:
        own = [row for row in small if row["id"] in looks]
        again = _with_signals(own, lambda row, claim: claim["signals"] | looks[row["id"]].get(claim["start"], {}))
        runs |= {"256M, the photos of the next row": _judged(own)} if len(own) < len(small) else {}
        runs["256M, with a second look"] = _judged(again)
    if larger:
        runs |= {"500M": _judged(larger), "500M, after `fit --no-labels`": _without_labels(larger)}
    found["variants"] = {name: _caught(rows, truth) for name, rows in runs.items()}
    found["foreign"] = foreign_texts(tested("captions"), tested("control"))
    found["statements"] = claims_labelled.figures(_judged(small))
    sentences = _judged(tested("sentences"))
    right = [row for row in sentences if row["correct"]]
    flagged = rate([(row["image"], any(own["doubtful"] for own in row["claims"])) for row in right])
    found["sentences"] = short_answers(sentences) | {"flagged": flagged}
    return found


if __name__ == "__main__":
    args, out = command_line(__doc__).parse_args(), RESULTS / "claims.json"
    out.write_text(json.dumps(json.loads(out.read_text()) | figures(args.data, args.work, args.every_photo)) + "\n")
