"""The results file of `uqkernels run`: JSON Lines, with one row for each item, in the data's order.

Each row carries the settings that made it, so files can be joined or cut with ordinary tools.
"""

import json
from dataclasses import replace
from typing import Any

from uqkernels.files import older_formats
from uqkernels.files.lines import LineFormat

VERSION = 1
FORMAT = LineFormat("run", "id", lambda row: "scores" in row or "error" in row, VERSION)
read = FORMAT.read
# `eval` takes rows made by hand too. `run` changes only a file whose every row has its own marks.
RESUMABLE = replace(FORMAT, recognises=lambda row: FORMAT.recognises(row) and row.keys() >= {"id", "item", "settings"})


def is_ambiguous(entry: dict[str, Any]) -> bool:
    """Whether one of a row's `fields` has no label because the order of a date's day and month would decide it."""
    return entry.get("correct") is None and entry.get("truth") is not None


def differences(a: dict[str, Any], b: dict[str, Any]) -> str:
    """Describe how the settings `a` differ from `b`, for an error: "alpha 0.6, not 2.0". Empty if they agree."""
    a, b = older_formats.with_weights_hash(a, b), older_formats.with_weights_hash(b, a)
    names = [name for name in {**a, **b} if a.get(name) != b.get(name)]
    return "; ".join(f"{name} {json.dumps(a.get(name))}, not {json.dumps(b.get(name))}" for name in names)
