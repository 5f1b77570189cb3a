"""Turns what `measure.py` stored into `bench/results/claims.json`, which `make docs` draws.

Doubts are worked out here from the stored signals, with the weights that the package now has.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bench.claims import finder, labelled
from bench.claims.data import LARGER, SMALL, Row, command_line, split, stored
from bench.claims.foreign import foreign_texts
from bench.claims.intervals import auroc, rate
from bench.claims.truth import GRID, PIXELS, Truth
from bench.timing import RESULTS
from uqkernels.evaluation.analysis import unlabelled_fitting
from uqkernels.scoring.claims import doubt
from uqkernels.scoring.claims.claim import Claim
from uqkernels.view import heat

SEEN_RECEIPTS = 42  # on which the weights and the cut-off for fields were chosen


def _judged(
    rows: Sequence[Row],
    signals: Callable[[Row, Row], Row] = lambda row, claim: claim["signals"],
    weights: doubt.DoubtWeights = doubt.DEFAULT,
) -> list[Row]:
    def judge(row: Row, claim: Row) -> Row:
        return vars(weights.judge(Claim(**{"image_attention": [], **claim, "signals": signals(row, claim)})))

    return [row | {"claims": [judge(row, own) for own in row["claims"]]} for row in rows]


def _without(name: str) -> Callable[[Row, Row], Row]:
    return lambda _, claim: {own: x for own, x in claim["signals"].items() if name not in own}


def invented_objects(rows: Sequence[Row], truth: Truth) -> Row:
    """Over the first mentions that are claims. `no_claim` counts the others, and the invented ones among them."""
    every = [one for row in rows for one in truth.named(row)]
    named = [one for one in every if one.claim is not None and one.claim["kind"] == "object"]
    wrong, images, doubts = zip(*((one.invented, one.image, one.claim["doubt"]) for one in named), strict=True)
    cut_off = np.quantile([one.claim["doubt"] for one in named if not one.invented], 0.93)
    return {
        "photos": len(rows),
        "no_claim": [len(every) - len(named), sum(one.invented for one in every) - sum(wrong)],
        **auroc(wrong, doubts, images, [one.claim["signals"]["entropy"] for one in named]),
        "caught": rate([(one.image, one.claim["doubtful"]) for one in named if one.invented]),
        "flagged": rate([(one.image, one.claim["doubtful"]) for one in named if not one.invented]),
        "at_seven": rate([(one.image, one.claim["doubt"] > cut_off) for one in named if one.invented]),
    }


def heat_maps(rows: Sequence[Row], truth: Truth) -> Row:
    """How often a map's peak is in a box of its object, and how often a random pixel would be."""
    edges = np.linspace(0, 1, GRID + 1)[:-1]
    boxes, hits, chances = np.array([[x, y, x + 1 / GRID, y + 1 / GRID] for y in edges for x in edges]), [], []
    for one in (one for row in rows for one in truth.named(row)):
        if one.claim is not None and (mask := truth.mask(one)) is not None:
            peak = heat.heat_map(boxes, one.claim["image_attention"], (PIXELS, PIXELS)).argmax()
            hits.append((one.image, mask.ravel()[peak]))
            chances.append(mask.mean())
    return {"hits": rate(hits), "chance": round(100 * float(np.mean(chances)), 1)}


def short_answers(rows: Sequence[Row], form: str) -> Row:
    answers = _judged([row[form] | {"image": row["image"], "wrong": not row["correct"]} for row in rows])
    doubts = [doubt.overall([Claim(**own) for own in row["claims"]], row["token_logprob"]) for row in answers]
    wrong, images, entropy = ([row[name] for row in answers] for name in ("wrong", "image", "entropy"))
    flags = [(row["wrong"], (row["image"], any(own["doubtful"] for own in row["claims"]))) for row in answers]
    return auroc(wrong, doubts, images, entropy) | {
        "caught": rate([own for bad, own in flags if bad]),
        "flagged": rate([own for bad, own in flags if not bad]),
    }


def receipt_fields(rows: Sequence[Row]) -> Row:
    """A field that was cut off has no claim, and is left out."""
    fields = ((row["id"], own, row["wrong"][own["name"]]) for row in rows for own in row["claims"])
    images, claims, wrong = zip(*fields, strict=True)
    verdicts = list(zip(images, wrong, (own["doubtful"] for own in claims), strict=True))
    return auroc(wrong, [own["doubt"] for own in claims], images, [-own["signals"]["logprob"] for own in claims]) | {
        "receipts": len(rows),
        "wrong": rate([(image, bad) for image, bad, _ in verdicts]),
        "kept": rate([(image, not flagged) for image, _, flagged in verdicts]),
        "kept_wrong": rate([(image, bad) for image, bad, flagged in verdicts if not flagged]),
    }


def anchors(work: Path, model: str) -> dict[str, unlabelled_fitting.Anchors]:
    own = {row["id"]: row["claims"] for row in stored(work, model)}
    return unlabelled_fitting.anchors((own[row["id"]], row["claims"]) for row in stored(work, f"{model}-swapped"))


def figures(data: Path, work: Path) -> Row:
    truth, test = Truth(data), split(data)[1]
    small, larger = (_judged([row for row in stored(work, name) if row["id"] in test]) for name in (SMALL, LARGER))
    looks = {(row["id"], at): {"second_look": x} for row in stored(work, "second-look") for at, x in row["odds"]}
    fitted = doubt.DoubtWeights("", {**doubt.DEFAULT.rules})
    fitted.rules["object"] = [unlabelled_fitting.rescaled(anchors(work, LARGER)), *doubt.DEFAULT.rules["object"]]
    runs = {
        "256M": small,
        "256M, second look": _judged(small, lambda row, x: x["signals"] | looks.get((row["id"], x["start"]), {})),
        "256M, no lens (vLLM's weights)": _judged(small, _without("lens")),
        "500M": larger,
        "500M, `fit --no-labels`": _judged(larger, weights=fitted),
    }
    receipts = stored(work, "receipts")
    later = [row for row in receipts if row["place"] >= SEEN_RECEIPTS]
    return {
        "anchors": {name: anchors(work, name) for name in (SMALL, LARGER)},
        "finder": finder.figures(),
        "objects": {name: invented_objects(rows, truth) for name, rows in runs.items()},
        "heat": {"256M": heat_maps(small, truth), "500M": heat_maps(larger, truth)},
        "statements": labelled.figures(small),
        "foreign": foreign_texts(stored(work, "captions"), stored(work, "control")),
        "short": {form: short_answers(stored(work, "short-answers"), form) for form in ("word", "sentence")},
        "receipts": {
            "All": receipt_fields(_judged(receipts, _without("second_look"))),
            "Unseen": receipt_fields(_judged(later, _without("second_look"))),
            "Unseen, second look": receipt_fields(_judged(later)),
        },
        "cost": [[row["generating"], row["scoring"]] for row in stored(work, "cost")],
    }


if __name__ == "__main__":
    args = command_line(__doc__).parse_args()
    (RESULTS / "claims.json").write_text(json.dumps(figures(args.data, args.work)) + "\n")
