"""The tables about claims in the docs, from `bench/results/claims.json` and `claims_time.json`."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from bench.intervals import ratio
from bench.markdown import table
from bench.timing import RESULTS

_SIGNALS = {
    "entropy": "Entropy", "logprob": "Log-probability, as in TLC-A", "position": "Position in the answer (a control)",
    "image_information": "Image information", "attention": "Attention", "lens": "The lens", "check": "The check",
    "doubt": "**`doubt`**",
}  # fmt: skip


def _read(name: str = "claims") -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _interval(values: Sequence[float], unit: str = "", sign: str = "") -> str:
    value, low, high = (f"{x:{sign}.1f}" for x in values)
    return f"{value}{unit} ({low} to {high})"


def invented() -> str:
    rows = (
        [
            name, x["photos"], f"{x['invented']} of {x['mentions']}", _interval(x["signals"]["doubt"]["auroc"]),
            _interval(x["caught"], "%"), _interval(x["flagged"], "%"), _interval(x["words_marked"], "%"),
        ]
        for name, x in _read()["objects"].items()
    )  # fmt: skip
    return table(["Model", "Photos", "Invented", "AUROC", "Invented caught", "Real flagged", "All words marked"], rows)


def every_mention() -> str:
    rows = (
        [name, x["not_claims"][0], x["not_claims"][1], _interval(x["all_mentions"])]
        for name, x in _read()["objects"].items()
    )
    return table(["Model", "Mentions that are no object claim", "Of those, invented by CHAIR", "AUROC with them"], rows)


def signals() -> str:
    runs = {name: x for name, x in _read()["objects"].items() if name in ("256M, test photos", "500M")}
    rows = (
        [title, *(_interval(x["signals"][name]["auroc"]) for x in runs.values())] for name, title in _SIGNALS.items()
    )
    return table(["AUROC of", *runs], rows)


def heat() -> str:
    rows = (
        [
            name,
            x["objects"],
            *(f"{_interval(x[at], '%')}; chance is {x[f'{at}_chance'][0]:.0f}%" for at in ("cell", "pixel")),
        ]
        for name, x in _read()["heat"].items()
    )
    return table(["Model", "Objects", "The peak's token touches the object", "The peak's pixel is in its box"], rows)


def short() -> str:
    rows = (
        [name, x["questions"], _interval(x["entropy"]), _interval(x["auroc"]), _interval(x["gain"], sign="+")]
        for name, x in _read()["short"].items()
    )
    return table(["Questions", "Count", "Entropy's AUROC", "`doubt`'s AUROC", "Gain over entropy"], rows)


def claims_time() -> str:
    requests = _read("claims_time")["requests"]

    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    rows = {
        "Claims in an answer": spread([x["claims"] for x in requests], ".0f"),
        "Rows in the one pass": spread([x["rows"] for x in requests], ".0f"),
        "Generating under `sdpa`, seconds": spread([x["sdpa"] for x in requests], ".2f"),
        "Generating on our loop, seconds": spread([x["generating"] for x in requests], ".2f"),
        "VAUQ and the claims, seconds": spread([x["scoring"] for x in requests], ".2f"),
        "The same, as a share of our generating": spread([x["scoring"] / x["generating"] for x in requests], ".1%"),
    }
    whole = ratio([x["generating"] + x["scoring"] for x in requests], [x["sdpa"] for x in requests])
    rows["The whole request against `sdpa`'s, with its interval (target: at most +15%)"] = whole.change()
    return table(["Measure", f"Median of {len(requests)} requests (lowest to highest)"], rows.items())


TABLES = (invented, every_mention, signals, heat, short, claims_time)
