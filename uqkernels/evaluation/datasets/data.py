"""A data set of questions, as a stream of items."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets import cells, layouts, tables
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.images import Pages
from uqkernels.files.records import Record, column_name, named_fields

COLUMNS = ("id", "image", "question", "answers", "choices", "boxes", "answer", "correct", "fields")
_LONGEST_KEPT = 80  # characters, of another column's value
_MOST_NAMES = 40  # of columns, in an error
_SHORT_ANSWER_WORDS = 8


@dataclass
class Survey:
    """What `run` learns of a data set before it loads the model.

    Attributes:
        most_fields: the most fields that one item asks for.
        given: the items that bring an answer to score.
        labelled: those that have a truth of any kind.
        for_a_judge: those whose references an answer will hardly ever equal.
    """

    items: int = 0
    most_fields: int = 0
    given: int = 0
    labelled: int = 0
    for_a_judge: int = 0

    def add(self, item: Item) -> None:
        self.items += 1
        self.most_fields = max(self.most_fields, len(item.fields))
        self.given += item.answer is not None
        self.labelled += bool(item.answers or item.fields) or item.correct is not None
        if item.answers and item.correct is None and not item.choices:
            self.for_a_judge += item.needs_judge or all(len(x.split()) > _SHORT_ANSWER_WORDS for x in item.answers)


@dataclass(frozen=True)
class DataSet:
    """An iterable of `Item`s. Each iteration reads the source again, a few rows at a time.

    Attributes:
        source: a file, a Hugging Face data set's folder, or its name on the hub.
        layout: one of `layouts.LAYOUTS`; by default the one that the columns show.
        columns: maps one of our `COLUMNS` to the data's own name for it, where they differ.
        images: the folder that relative paths start from; by default the file's own.
        corners: whether plain boxes are [x0, y0, x1, y1], in place of COCO's [x, y, width, height].
        pages: the pages to show of each document. None means all.
    """

    source: str
    layout: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    images: Path | None = None
    corners: bool = False
    subset: str | None = None
    split: str | None = None
    limit: int | None = None
    pages: Pages | None = None

    def _records(self) -> Iterator[Record]:
        asking = [column_name(self.columns.get(name, name)) for name in ("question", "fields")]
        # With the last two, a table is found under POPE's names, or though --column has a typo.
        return tables.records(self.source, [*asking, "question", "question_id"], self.subset, self.split)

    def __iter__(self) -> Iterator[Item]:
        items = (
            replace(item, pages=self.pages, record=(self.source, self.subset, self.split, position))
            for position, record in enumerate(self._records())
            for item in self._items(position, *record)
        )
        return itertools.islice(items, self.limit)

    def _check_renamed_columns(self) -> None:
        wanted = {column_name(theirs): ours for ours, theirs in self.columns.items()}
        found: dict[str, None] = {}
        for _, record in self._records() if wanted else ():
            found |= dict.fromkeys(map(column_name, record if isinstance(record, dict) else ()))
            if wanted.keys() <= found.keys():
                return
        if found:
            absent = next(name for name in wanted if name not in found)
            raise InputError(
                f"--column {wanted[absent]}={absent}: {self.source} has no such column. "
                f"It has {', '.join(list(found)[:_MOST_NAMES])}"
            )

    def survey(self) -> Survey:
        """Read the whole data set once. Raises InputError if a renamed column is missing, or no item can be scored."""
        self._check_renamed_columns()
        found, usable, first = Survey(), False, None
        for item in self:
            found.add(item)
            if not usable:
                absent = [x for x in item.images if isinstance(x, Path) and not x.exists()]
                reason = item.error or (absent and f"there is no image at {absent[0]} (--images names their folder)")
                usable, first = not reason, first or reason
        if not usable:
            raise InputError(f"no item of {self.source} can be used: {first}" if first else f"{self.source} is empty")
        return found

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
                hint = f" (its fields are {', '.join(list(record)[:_MOST_NAMES])}; --column OURS=THEIRS renames one)"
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
