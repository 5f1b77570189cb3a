"""The figures of docs/field-results.md, from what `receipts_measure.py` stored. It needs no model.

    python -m bench.receipts_tables DATA WORK   # label the fields, and write bench/results/receipt_fields.jsonl
    python -m bench.receipts_tables             # start from that file

Both then write bench/results/receipts.json, and the tables of the page. The files hold no text of a receipt.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.markdown import table
from uqkernels.evaluation.analysis import claim_fitting, compare, cut_offs, fitting, metrics
from uqkernels.evaluation.datasets.values import same_value
from uqkernels.scoring.claims.doubt import DEFAULT
from uqkernels.scoring.fields.shape import DOCUMENT_RESOLUTION

ROOT = Path(__file__).parents[1]
FIELDS, FIGURES = (ROOT / "bench" / "results" / name for name in ("receipt_fields.jsonl", "receipts.json"))
PAGE = ROOT / "docs" / "field-results.md"
NAMES = ("company", "date", "address", "total")
FOLDS, MAX_ERROR = 5, 0.05  # fixed before any result was seen; a receipt's fold is its place modulo FOLDS
SEEN = 24  # the default rule was chosen after looking at this many receipts, and before the others were read

# Every signal that was tried: its title, and the sign that should make it higher for a wrong value.
TRIED = {
    "value_surprise": ("`value_surprise`", 1),
    "weakest_token": ("`weakest_token`", 1),
    "ending": ("`ending`", 1),
    "entropy": ("`entropy`, the highest of any token", 1),
    "summed_entropy": ("Summed entropy", 1),
    "mean_logprob": ("Mean log-probability", -1),
    "margin": ("The smallest margin to the runner-up", -1),
    "image_information": ("`image_information`", -1),
    "image_support": ("`image_support`", -1),
    "no_image": ("Log-probability lost with the whole image hidden, for each token", -1),
    "no_thumbnail": ("Log-probability with the thumbnail hidden", -1),
    "no_tiles": ("Log-probability with the tiles hidden", -1),
    "alone": ("Log-probability when the field is asked for alone", -1),
    "attention": ("`attention`", -1),
    "lens": ("`lens`", -1),
    "lens_contrast": ("`lens_contrast`", -1),
    "spread": ("The entropy of the heat map", 1),
    "length": ("The number of tokens (a control)", 1),
}


def _other_signals(line: dict[str, Any], name: str) -> dict[str, float]:
    field = line["fields"][name]

    def own(values: str) -> list[Any]:
        return [line[values][index] for index in field["tokens"]]

    found = {
        "summed_entropy": sum(own("entropy")),
        "mean_logprob": fmean(own("logprob")),
        "margin": min(first - second for first, second, *_ in own("likeliest_logprob")),
        "spread": float(special.entr(field["image_attention"]).sum()),
        "length": len(field["tokens"]),
    }
    if "no_image" in line:
        found["no_image"] = fmean(own("logprob")) - fmean(own("no_image"))
        found |= {view: sum(own(view)) for view in ("no_thumbnail", "no_tiles")}
        found["alone"] = sum(line[f"alone_{name}"])
    return found


def labelled_fields(data: Path, work: Path) -> Iterator[dict[str, Any]]:
    """A field that was cut off is wrong, and has no signals. The receipts are Malaysian, so the day comes first."""
    receipts, lines = (
        list(map(json.loads, path.read_text().splitlines()))
        for path in (data / "receipt_fields.jsonl", work / "receipts.jsonl")
    )
    truth = {receipt["id"]: receipt["fields"] for receipt in receipts}
    for line in sorted(lines, key=lambda line: (line["resolution"], line["place"])):
        for name in NAMES:
            row = {x: line[x] for x in ("resolution", "place", "tiles")} | {"name": name, "correct": False}
            if field := line["fields"].get(name):
                said = "" if field["text"] == '""' else json.loads(f'"{field["text"]}"')
                row["correct"] = bool(same_value(said, truth[line["id"]][name], date_order="dmy"))
                row |= fitting.rounded({"signals": field["signals"], "others": _other_signals(line, name)})
            yield row


def _accuracy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    receipt = np.unique([row["place"] for row in rows], return_inverse=True)[1]
    right = np.bincount(receipt, [row["correct"] for row in rows]) / len(NAMES)
    resampled = np.concatenate([times @ right / len(right) for times in metrics.resamples(len(right))])
    return {
        "receipts": len(right),
        "tiles": fmean(row["tiles"] for row in rows),
        "by_name": {name: sum(row["correct"] for row in rows if row["name"] == name) for name in NAMES},
        "cut_off": sum("signals" not in row for row in rows),
        "right": float(right.mean()),
        "interval": metrics.interval(resampled),
    }


def _within_names(data: claim_fitting.Claims, scores: np.ndarray) -> float:
    """The AUROC over the pairs of a wrong and a right value that have the same name."""
    sides = [(scores[own & data.wrong], scores[own & ~data.wrong]) for own in (data.names == name for name in NAMES)]
    sides = [(bad, good) for bad, good in sides if len(bad) and len(good)]
    return float(sum(stats.mannwhitneyu(*own).statistic for own in sides) / sum(len(a) * len(b) for a, b in sides))


def _kept(wrong: np.ndarray, scores: np.ndarray, splits: list[metrics.Split]) -> dict[str, int]:
    """What is kept at `MAX_ERROR`: with hindsight, and when each fold's cut-off is chosen on the other folds."""
    kept = np.zeros(len(wrong), dtype=bool)
    for inside, outside in splits:
        found = cut_offs.highest(wrong[inside], scores[inside], MAX_ERROR)
        kept[outside] = found is not None and scores[outside] <= found
    best = cut_offs.highest(wrong, scores, MAX_ERROR)
    hindsight = 0 if best is None else int((scores <= best).sum())
    return {"with_hindsight": hindsight, "kept": int(kept.sum()), "kept_wrong": int(wrong[kept].sum())}


def figures(rows: list[dict[str, Any]]) -> dict[str, Any]:
    sizes = sorted({row["resolution"] for row in rows})
    shared = set.intersection(*({row["place"] for row in rows if row["resolution"] == size} for size in sizes))
    asked = [row for row in rows if row["resolution"] == DOCUMENT_RESOLUTION]
    read = [row for row in asked if "signals" in row]
    wrong, places = np.array([not row["correct"] for row in read]), np.array([row["place"] for row in read])
    columns = (["field"] * len(read), [row["name"] for row in read], [row["signals"] for row in read])
    data = claim_fitting.Claims(wrong, places, *(np.array(own, dtype=object) for own in columns))
    splits = [((places % FOLDS != n).nonzero()[0], (places % FOLDS == n).nonzero()[0]) for n in range(FOLDS)]
    baseline, rule = -data.column("logprob"), DEFAULT.rules["field"][0]

    later = places >= SEEN

    def ranking(scores: np.ndarray, own: np.ndarray = places >= 0) -> dict[str, Any]:
        found = compare.ranking(wrong[own], scores[own], baseline[own], places[own], "logprob")
        return found | {"within": _within_names(data[own], scores[own])}

    def with_baseline(signal: np.ndarray) -> np.ndarray:
        features, odds = np.column_stack([data.column("surprise"), signal]), np.empty(len(wrong))
        for inside, outside in splits:
            model = make_pipeline(StandardScaler(), LogisticRegression()).fit(features[inside], wrong[inside])
            odds[outside] = model.decision_function(features[outside])
        return odds

    default, nameless = special.expit(data.odds(rule)), data[np.arange(len(wrong))]
    nameless.names[:] = ""
    rules = {
        "Summed log-probability": baseline,
        "Default `doubt`": default,
        "Fitted, out of fold": claim_fitting.out_of_fold(data, splits),
        "Fitted without the fields' names, out of fold": claim_fitting.out_of_fold(nameless, splits),
    }
    tried = {
        x: sign * np.array([(row["signals"] | row["others"])[x] for row in read]) for x, (_, sign) in TRIED.items()
    }
    return {
        "by_resolution": {
            str(size): _accuracy([row for row in rows if row["resolution"] == size and row["place"] in shared])
            for size in sizes
        },
        "all": _accuracy(asked),
        "fields": len(wrong),
        "wrong": int(wrong.sum()),
        "rules": {title: ranking(own) | _kept(wrong, own, splits) for title, own in rules.items()},
        "later": {"receipts": len(set(places[later])), "fields": int(later.sum()), "wrong": int(wrong[later].sum())},
        "later_rules": {title: ranking(own, later) for title, own in rules.items() if later.any()},
        "cut_offs": [
            cut_offs.at(x, wrong, default, places) for x in (0.1, 0.25, 0.5, 0.75, 0.9, 1) if default.min() <= x
        ],
        "tried": {x: {"alone": ranking(own), "added": ranking(with_baseline(own))} for x, own in tried.items()},
    }


def _tables(found: dict[str, Any]) -> dict[str, str]:
    def accuracy(size: str, x: dict[str, Any]) -> list[Any]:
        share = "{:.0%} ({:.0%} to {:.0%})".format(x["right"], *x["interval"])
        return [size, x["receipts"], f"{x['tiles']:.1f}", *x["by_name"].values(), x["cut_off"], share]

    def ranking(x: dict[str, Any]) -> list[str]:
        return [compare.with_interval(x), compare.with_interval(x, difference=True), f"{100 * x['within']:.1f}"]

    def kept(x: dict[str, Any]) -> list[str]:
        hindsight, others = (f"{x[name]} ({x[name] / found['fields']:.1%})" for name in ("with_hindsight", "kept"))
        return [hindsight, f"{others}, with {x['kept_wrong']} wrong"]

    ranks = ("AUROC (95%)", "Gain over summed log-probability (95%)", "Within one field")

    def rules(scores: dict[str, Any], receipts: int, fields: int, wrong: int) -> str:
        rows = ([title, *ranking(x)] for title, x in scores.items())
        return f"{receipts} receipts, {fields} fields, {wrong} of them wrong.\n\n{table(('Score', *ranks), rows)}"

    return {
        "accuracy": table(
            ("Resolution", "Receipts", "Tiles", *map(str.title, NAMES), "Cut off", "Fields right (95%)"),
            [accuracy(*own) for own in (*found["by_resolution"].items(), (str(DOCUMENT_RESOLUTION), found["all"]))],
        ),
        "rules": rules(found["rules"], found["all"]["receipts"], found["fields"], found["wrong"]),
        "later": rules(found["later_rules"], **found["later"]),
        "kept": table(
            ("Score", "Kept, with hindsight", "Kept, with the cut-off chosen on other receipts"),
            ([title, *kept(x)] for title, x in found["rules"].items()),
        ),
        "cut_offs": table(cut_offs.HEADINGS, cut_offs.table(found["cut_offs"])),
        "tried": table(
            ("Signal", *ranks, "Gain when added to it (95%)"),
            (
                [TRIED[name][0], *ranking(x["alone"]), compare.with_interval(x["added"], difference=True)]
                for name, x in found["tried"].items()
            ),
        ),
    }


def redrawn() -> str:
    """The page, with its tables made from the committed figures."""
    tables = _tables(json.loads(FIGURES.read_text()))
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]}\n<!-- end -->", PAGE.read_text())


if __name__ == "__main__":
    if sys.argv[1:]:
        FIELDS.write_text("".join(json.dumps(row) + "\n" for row in labelled_fields(*map(Path, sys.argv[1:]))))
    measured = figures(list(map(json.loads, FIELDS.read_text().splitlines())))
    FIGURES.write_text(json.dumps(fitting.rounded(measured), indent=1) + "\n")
    PAGE.write_text(redrawn())
