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


def _rate(values: Sequence[float]) -> str:
    return f"{_interval(values[:3], '%')} of {values[3]}"


def finder() -> str:
    rows = []
    for kind, x in _read()["finder"]["kinds"].items():
        counts = [x["labels"], x["found"], x["unchecked"]]
        rows.append([f"`{kind}`", *counts, counts[0] - sum(counts[1:]), x["claims"] - x["right"]])
    return table(["Kind", "Labelled", "Got a claim", "Unchecked", "Neither", "Claims with no label"], rows)


def captions() -> str:
    found = _read()["foreign"]
    titles = {
        "any_flag": "True captions with any flag", "false_captions": "Captions with a planted object that get a flag",
        "properties": "Pairs that differ in a property, ranked rightly",
    }  # fmt: skip
    return table([f"On {found['photos']} photos", "Share"], ([title, _rate(found[x])] for x, title in titles.items()))


def planted() -> str:
    rows = (
        [name, _interval(x["auroc"]), _rate(x["caught"]), _rate(x["flagged"])]
        for name, x in _read()["foreign"]["planted"].items()
    )
    return table(["Planted", "AUROC", "False ones caught", "True ones flagged"], rows)


def over_control() -> str:
    found = _read()["foreign"]["over_control"]
    row = [_interval(found["auroc"]), _interval(found["gain"], sign="+")]
    return table(["AUROC of `rivals` on planted actions", "Gain over the same with the image hidden"], [row])


def variants() -> str:
    rows = (
        [
            name, x["photos"], f"{x['invented']} of {x['mentions']}", _interval(x["auroc"]),
            *(_interval(x[own], "%") for own in ("caught", "flagged", "at_seven")),
        ]
        for name, x in _read()["variants"].items()
    )  # fmt: skip
    return table(["Model", "Photos", "Invented", "AUROC", "Caught", "Real flagged", "Caught at 7% flagged"], rows)


def statements() -> str:
    found = _read()["statements"]
    row = [_rate(found[name]) for name in ("caught", "or_unchecked", "false")]
    return table(["Wrong statements caught", "Caught or unchecked", "Flags that are false"], [row])


def sentences() -> str:
    x = _read()["sentences"]
    row = [x["questions"], _interval(x["entropy"]), _interval(x["auroc"]), _interval(x["gain"], sign="+")]
    names = ["Questions", "Entropy's AUROC", "`doubt`'s AUROC", "Gain over entropy", "Right answers flagged"]
    return table(names, [[*row, _rate(x["flagged"])]])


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


TABLES = (
    invented, every_mention, signals, heat, short, finder, captions, planted, over_control, variants, statements,
    sentences, claims_time,
)  # fmt: skip
