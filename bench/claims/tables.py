"""The tables about claims in the docs, from `bench/results/claims.json`."""

import json
from collections.abc import Sequence
from typing import Any

from bench.markdown import table
from bench.timing import RESULTS


def _read() -> Any:
    return json.loads((RESULTS / "claims.json").read_text())


def _interval(values: Sequence[float], sign: str = "") -> str:
    """A value and its interval, and then any number of items."""
    value, low, high = (f"{x:{sign}.0f}" for x in values[:3])
    return f"{value} ({low} to {high})" + "".join(f" of {count}" for count in values[3:])


def _cells(found: dict[str, Any], names: str) -> list[str]:
    return [_interval(found[name], "+" * (name == "gain")) for name in names.split()]


def invented() -> str:
    rows = (
        [name, *_cells(x, "auroc gain caught flagged"), f"{x['at_seven'][0]:.0f}"]
        for name, x in _read()["objects"].items()
    )
    return table(["Model", "AUROC", "Over entropy", "Invented caught", "Real flagged", "Caught at 7% flagged"], rows)


def statements() -> str:
    titles = ["Wrong statements caught", "Caught or unchecked", "Flags that are false", "Words unchecked"]
    return table(titles, [_cells(_read()["statements"], "caught or_unchecked false words_unchecked")])


def planted() -> str:
    rows = ([name, *_cells(x, "auroc caught flagged")] for name, x in _read()["foreign"]["planted"].items())
    return table(["Planted", "AUROC", "False ones caught", "True ones flagged"], rows)


def captions() -> str:
    found = _read()["foreign"]
    titles = ["True captions with any flag", "Property pairs ranked rightly", "Actions: AUROC that the image adds"]
    return table(titles, [[*_cells(found, "any_flag properties"), *_cells(found["over_control"], "gain")]])


def short() -> str:
    rows = ([f"A {form}", *_cells(x, "auroc gain caught flagged")] for form, x in _read()["short"].items())
    return table(["Answer", "AUROC", "Over entropy", "Wrong caught", "Right flagged"], rows)


def receipts() -> str:
    found = _read()["receipts"].items()
    rows = ([f"{name}: {x['receipts']}", *_cells(x, "auroc gain kept kept_wrong")] for name, x in found)
    return table(["Receipts", "AUROC", "Over log-probability", "Not flagged", "Wrong among those"], rows)


def cost() -> str:
    columns = zip(*((writing, scoring, 100 * scoring / writing) for writing, scoring in _read()["cost"]), strict=True)
    cells = [f"{min(own):.{digits}f} to {max(own):.{digits}f}" for own, digits in zip(columns, (1, 1, 0), strict=True)]
    return table(["Writing, core-seconds", "VAUQ and claims, core-seconds", "Share"], [cells])


def heat() -> str:
    rows = ([name, _interval(x["hits"]), f"{x['chance']:.0f}"] for name, x in _read()["heat"].items())
    return table(["Model", "Peak in the object's box", "By chance"], rows)


def finder() -> str:
    rows = []
    for kind, x in _read()["finder"]["kinds"].items():
        counts = [x["labels"], x["found"], x["unchecked"]]
        rows.append([f"`{kind}`", *counts, counts[0] - sum(counts[1:]), x["claims"] - x["right"]])
    return table(["Kind", "Labelled", "Got a claim", "Unchecked", "Neither", "Claims with no label"], rows)


TABLES = (invented, statements, planted, captions, short, receipts, cost, heat, finder)
