"""The labelled rows of one or more results files, as `eval` and `fit` read them."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uqkernels.errors import InputError
from uqkernels.evaluation.analysis import metrics, units
from uqkernels.evaluation.run import results
from uqkernels.files import require_file
from uqkernels.files.lines import Row

# Files may differ in these and still be pooled: they change no score's meaning.
_FREE = ("model", "revision", "labels", "seed", "max_new_tokens", "claims", "truth", "date_order")
MISTAKES_SHOWN = 12


@dataclass
class Labelled:
    """The rows that have a label, and the settings that made them.

    Attributes:
        left_out: how many rows failed or have no label.
        mistakes: the most confident wrong answers. Only these keep their heat maps, and have their file's `folder`.
        unit: what a row stands for: an "answer", a "claim" or a "field".
    """

    rows: list[Row] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    mistakes: list[Row] = field(default_factory=list)
    unit: str = "answer"

    @property
    def baseline(self) -> str:
        """The score that the others are compared with."""
        return "logprob" if self.unit == "field" else "entropy"

    def is_probability(self, name: str) -> bool:
        """Whether a calibration made the score `name`."""
        calibrated = (str(row.get("doubt_weights")).startswith("calibration") for row in self.rows)
        return name == "risk" or (name == "doubt" and self.unit != "answer" and all(calibrated))

    @property
    def wrong(self) -> np.ndarray:
        return np.array([not row["correct"] for row in self.rows], dtype=bool)

    @property
    def groups(self) -> np.ndarray:
        return metrics.image_groups([row.get("images", ()) for row in self.rows])

    def scores(self, name: str) -> np.ndarray:
        """Each row's score by the method `name`, or NaN where it has none."""
        return np.array([row["scores"].get(name) for row in self.rows], dtype=float)

    def has_column(self, name: str) -> bool:
        return any(_cell(row, name) is not None for row in self.rows)

    def column(self, name: str) -> np.ndarray:
        """Each row's value in a column. A row that has none gets its file's name."""
        return np.array([str(row["file"] if (x := _cell(row, name)) is None else x) for row in self.rows])


def _cell(row: Row, name: str) -> Any:
    value = row.get("columns", {}).get(name.lower(), row.get(name))
    return value if isinstance(value, str | int | float) else None


def _doubt(row: Row) -> float:
    return next((x for name in ("risk", "doubt", "vauq") if (x := row["scores"].get(name)) is not None), np.inf)


def _checked(row: Row, path: Path) -> Row:
    scores = row["scores"]
    if not isinstance(scores, dict) or not all(isinstance(x, int | float | None) for x in scores.values()):
        raise InputError(f"{path}, id {row.get('id')}: 'scores' must map names to numbers")
    if row["correct"] not in (True, False):
        raise InputError(f"{path}, id {row.get('id')}: 'correct' must be true, false or null")
    return {**row, "file": path.stem, "scores": ({"risk": row["risk"]} if "risk" in row else {}) | scores}


def _labelled_rows(path: Path, unit: str, left_out: Counter[str]) -> Iterator[Row]:
    has_unit = unit == "answer"
    for row in results.read(require_file(path)):
        has_unit |= f"{unit}s" in row
        if "error" in row:
            left_out["failed"] += 1
        elif unit != "answer":
            yield from units.rows_of(row, unit, left_out)
        elif row.get("correct") is None:
            left_out["unlabelled"] += 1
        else:
            yield row
    if not has_unit:
        raise units.nothing_found(path, unit)


def read_labelled(
    paths: Sequence[Path],
    features: bool = False,
    free: Iterable[str] = (),
    unit: str = "answer",
    compare_methods: bool = False,
) -> Labelled:
    """Pool results files, refusing those whose settings differ in a way that changes what the scores mean.

    `features` keeps the probe's inputs, which are large. `free` names more settings in which the files may differ.
    With `compare_methods`, each method must have one set of settings.
    """
    data, seen, ignored = Labelled(unit=unit), set(), {*_FREE, *free}
    methods: dict[str, Any] = {}
    for path in paths:
        own = set()
        for row in _labelled_rows(path, unit, data.left_out):
            row = _checked(row, path)
            settings = row.pop("settings", {})
            data.settings = data.settings if data.rows else settings
            a, b = ({name: x for name, x in one.items() if name not in ignored} for one in (settings, data.settings))
            if other := results.differences(a, b):
                raise InputError(f"{path} was made under other settings: {other}")
            data.settings = data.settings | {name: settings[name] for name in settings.keys() & {"quantised"}}
            for name, used in row.get("methods", {}).items() if compare_methods else ():
                if (first := methods.setdefault(name, used)) != used:
                    raise InputError(f"{path} has {name} under other settings: {results.differences(used, first)}")
            if (key := (row.get("item"), *row.get("images", ()))) in seen and key[0]:
                raise InputError(f"{path} repeats the item {row.get('id')} of an earlier file")
            own.add(key)
            if not features:
                row.pop("features", None)
            if not row["correct"]:
                data.mistakes = heapq.nsmallest(MISTAKES_SHOWN, [*data.mistakes, row | {"folder": path.parent}], _doubt)
            for name in ("attention_map", "heatmap"):  # the second is an older release's finished picture
                row.pop(name, None)
            data.rows.append(row)
        seen |= own
    return data
