"""A table of images, each with a text that somebody wrote about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets import cells, tables
from uqkernels.evaluation.datasets.caption_data import Annotations
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.images import Pages
from uqkernels.files.records import Record, column_name, named_fields, read_json

# Each of our columns, with the names under which it is found.
COLUMNS = {
    "id": ("id",),
    "image": ("image", "file_name", "filename", "image_path", "photo"),
    "text": ("text", "caption", "description", "answer"),
}


@dataclass(frozen=True)
class Texts:
    """An iterable of `Item`s, whose `answer` is the text. The attributes are as for `DataSet`."""

    source: str
    columns: Mapping[str, str] = field(default_factory=dict)
    images: Path | None = None
    subset: str | None = None
    split: str | None = None
    pages: Pages | None = None

    def _names(self, ours: str) -> tuple[str, ...]:
        return (column_name(self.columns[ours]),) if ours in self.columns else COLUMNS[ours]

    def _records(self) -> Iterator[Record]:
        path = Path(self.source)
        if path.suffix.lower() == ".json" and path.is_file() and _is_coco(path):
            coco = Annotations.read([path])
            return (
                Record(f"image {image}", {"id": f"{image}-{number}", "image": coco.files.get(image), "text": text})
                for image, texts in coco.references.items()
                for number, text in enumerate(texts, 1)
            )
        return tables.records(self.source, [*self._names("text"), *self._names("image")], self.subset, self.split)

    def _item(self, position: int, where: str, record: Any) -> Item:
        item, source = Item(position), Path(self.source)
        try:
            row = named_fields(record)
            found = {ours: next((row[x] for x in self._names(ours) if x in row), None) for ours in COLUMNS}
            item = item if cells.is_empty(found["id"]) else Item(cells.text(found["id"], "id"))
            if absent := next((ours for ours in ("image", "text") if row.keys().isdisjoint(self._names(ours))), None):
                raise InputError(
                    f"it has no {self._names(absent)[0]!r}, only {', '.join(list(row)[:40])} "
                    f"(--column {absent}=NAME renames one)"
                )
            images = cells.images(found["image"], self.images or (source if source.is_dir() else source.parent))
            item = replace(item, images=images)  # a row whose text is bad still says which photo it is about
            return replace(item, answer=cells.text(found["text"], "text"), pages=self.pages)
        except InputError as error:
            return replace(item, error=f"{where}: {error}")

    def __iter__(self) -> Iterator[Item]:
        return (self._item(position, *record) for position, record in enumerate(self._records()))

    def count(self) -> int:
        """Reads the whole table once. Raises InputError if no row can be checked."""
        count, usable, first = 0, False, None
        for count, item in enumerate(self, 1):  # noqa: B007
            absent = [x for x in item.images if isinstance(x, Path) and not x.exists()]
            reason = item.error or (absent and f"there is no image at {absent[0]} (--images names their folder)")
            usable, first = usable or not reason, first or reason
        if not usable:
            raise InputError(f"no row of {self.source} can be checked: {first}" if first else f"{self.source} is empty")
        return count


def _is_coco(path: Path) -> bool:
    try:
        content = read_json(path)
    except InputError:  # JSON Lines under another name, or a fault that the reader of records will name
        return False
    return isinstance(content, dict) and content.keys() >= {"images", "annotations"}
