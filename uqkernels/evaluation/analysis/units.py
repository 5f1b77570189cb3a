"""The claims or the fields of a results file, each as a row of its own, for `--unit`."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.run.results import is_ambiguous
from uqkernels.files.lines import Row

# The signals that are compared with `doubt`, each with the sign that makes it higher for a wrong claim.
_SIGNS = {"logprob": -1, "entropy": 1, "image_information": -1, "check": -1, "reask": 1}
_ADVICE = {"claim": "`uqkernels run --claims` records them", "field": "the data needs a `fields` column"}


def nothing_found(path: Path, unit: str) -> InputError:
    return InputError(f"{path} has no {unit}s: {_ADVICE[unit]}")


def _entries(row: Row, unit: str) -> list[dict[str, Any]]:
    if unit == "field":
        return [{**entry, "kind": "field", "name": name} for name, entry in row.get("fields", {}).items()]
    return [{**entry, "kind": str(entry["kind"]), "name": str(entry["name"])} for entry in row.get("claims", ())]


def _as_row(row: Row, entry: dict[str, Any]) -> Row:
    signals = {name: float(value) for name, value in entry["signals"].items()}
    scores = {"doubt": float(entry["doubt"])} | {x: sign * signals[x] for x, sign in _SIGNS.items() if x in signals}
    if not all(map(math.isfinite, [*scores.values(), *signals.values()])):
        raise ValueError
    is_field = entry["kind"] == "field"
    return {
        **{name: row[name] for name in ("id", "item", "images", "settings", "doubt_weights") if name in row},
        "question": entry["name"] if is_field else row.get("question", ""),
        "answer": entry["text"],
        "answers": [] if entry.get("truth") is None else [entry["truth"]],
        "correct": entry["correct"],
        "scores": scores,
        "signals": signals,
        "columns": row.get("columns", {}) | {"claim": entry["kind"], "field": entry["name"] if is_field else ""},
    }


def rows_of(row: Row, unit: str, left_out: Counter[str]) -> Iterator[Row]:
    """A row for each labelled claim or field of `row`. The others are counted in `left_out`.

    An object that is named again has the signals and the label of its first mention, so it counts once.
    """
    named = set()
    try:
        for entry in _entries(row, unit):
            key = (entry["kind"], entry["name"]) if entry["kind"] in ("object", "word") else None
            if entry["text"] is None:
                left_out["missing from their answers"] += 1
            elif entry.get("correct") is None:
                left_out["ambiguous dates" if is_ambiguous(entry) else "unlabelled"] += 1
            elif key is not None and key in named:
                left_out["repeated"] += 1
            else:
                named.add(key)
                yield _as_row(row, entry)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"id {row.get('id')}: its {unit}s are not as `uqkernels run` writes them") from None
