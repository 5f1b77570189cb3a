"""A data set of questions, as a stream of items."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets import cells, layouts, tables
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.records import column_name, named_fields

COLUMNS = ("id", "image", "question", "answers", "choices", "boxes", "answer", "correct", "fields")
_LONGEST_KEPT = 80  # characters, of another column's value


@dataclass(frozen=True)
class DataSet:
    """An iterable of `Item`s. Each iteration reads the source again, a few rows at a time.

    Attributes:
        source: a file, a Hugging Face data set's folder, or its name on the hub.
        layout: one of `layouts.LAYOUTS`; by default the one that the columns show.
        columns: maps one of our `COLUMNS` to the data's own name for it, where they differ.
        images: the folder that relative paths start from; by default the file's own.
        corners: whether plain boxes are [x0, y0, x1, y1], in place of COCO's [x, y, width, height].
    """

    source: str
    layout: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    images: Path | None = None
    corners: bool = False
    subset: str | None = None
    split: str | None = None
    limit: int | None = None

    def __iter__(self) -> Iterator[Item]:
        question, fields = (column_name(self.columns.get(name, name)) for name in ("question", "fields"))
        records = enumerate(tables.records(self.source, (question, fields), self.subset, self.split))
        return itertools.islice((item for position, x in records for item in self._items(position, *x)), self.limit)

    def survey(self) -> tuple[int, int]:
        """The number of items, and the most fields that one asks for. Raises InputError if none can be scored."""
        total, most_fields, usable, first = 0, 0, False, None
        for item in self:
            total, most_fields = total + 1, max(most_fields, len(item.fields))
            if not usable:
                absent = [x for x in item.images if isinstance(x, Path) and not x.exists()]
                reason = item.error or (absent and f"there is no image at {absent[0]} (--images names their folder)")
                usable, first = not reason, first or reason
        if not usable:
            raise InputError(f"no item of {self.source} can be used: {first}" if total else f"{self.source} is empty")
        return total, most_fields

    def _renamed(self, record: Any) -> layouts.Values:
        row = named_fields(record)
        sources = {ours: column_name(theirs) for ours, theirs in self.columns.items()}
        kept = {name: value for name, value in row.items() if name not in sources.values()}
        return kept | {ours: row.get(theirs) for ours, theirs in sources.items()}

    def _items(self, position: int, where: str, record: Any) -> list[Item]:
        item, hint, source = Item(position), "", Path(self.source)
        try:
            row = self._renamed(record)
            item = Item(_id(row, position), columns=_other_columns(row))
            layout = self.layout or ("plain" if self.columns else layouts.detect(row))
            if layout == "plain" and not (row.get("image") and (row.get("question") or row.get("fields"))):
                hint = f" (its fields are {', '.join(list(record)[:20])}; --column OURS=THEIRS renames one)"
            folder = self.images or (source if source.is_dir() else source.parent)
            return layouts.LAYOUTS[layout](row, item, folder, *([self.corners] if layout == "plain" else []))
        except InputError as error:
            return [Item(item.id, error=f"{where}: {error}{hint}")]


def _id(row: layouts.Values, position: int) -> str | int:
    value = next((row[name] for name in ("id", "question_id", "idx") if not cells.is_empty(row.get(name))), position)
    whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else cells.text(value, "id")


def _other_columns(row: layouts.Values) -> dict[str, str]:
    kept = {}
    for name in (
        name for name in row if name not in COLUMNS or (name == "fields" and not layouts.asks_for_fields(row))
    ):
        with contextlib.suppress(InputError):
            if len(value := cells.text(row[name], name)) <= _LONGEST_KEPT:
                kept[name] = value
    return kept
