"""Finds what has changed in an item since its row of results was written."""

import contextlib
import enum
from dataclasses import replace
from pathlib import Path

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files import older_formats
from uqkernels.files.images import pixel_hashes
from uqkernels.files.lines import Row


class Change(enum.Enum):
    NONE = enum.auto()
    LABELS = enum.auto()  # the true answers or the other columns. The answer and its scores still hold
    READING = enum.auto()  # the files are the same, but an older release misread them. The item is scored again
    QUESTION = enum.auto()
    IMAGES = enum.auto()


def _asks_the_same(item: Item, row: Row) -> bool:
    """The row's hash covers the truth too. So we put back the truth that the row was made with, and hash that."""
    truths = {name: entry.get("truth") for name, entry in row.get("fields", {}).items()}
    earlier = replace(
        item, answers=tuple(row.get("answers", ())), fields={name: truths.get(name) for name in item.fields}
    )
    return any(replace(earlier, correct=label).fingerprint() == row["item"] for label in (None, True, False))


def _change_of_images(item: Item, row: Row) -> Change:
    if not all(source.exists() for source in item.images if isinstance(source, Path)):
        return Change.NONE  # the row stays good, and a new method reports the missing file
    if "images" not in row or row.get("files") == item.files_hash():
        return Change.NONE
    with contextlib.suppress(InputError):
        if pixel_hashes(item.read_images()) == row["images"]:  # saved again, or a row from before we hashed files
            return Change.NONE
        with contextlib.suppress(OSError, TypeError, ValueError):
            if (
                "files" not in row
                and pixel_hashes(list(map(older_formats.image_as_first_read, item.images))) == row["images"]
            ):
                return Change.READING
    return Change.READING if row.get("files") == item.files_hash(as_older_releases=True) else Change.IMAGES


def needs_labels(item: Item, row: Row) -> bool:
    """For a row that asks what `item` asks, whether its truth or its columns are out of date."""
    return row["item"] != item.fingerprint() or row.get("columns", {}) != item.columns


def change(item: Item, row: Row) -> Change:
    """What separates `item` from the item that `row`, which has scores, was made for."""
    if row["item"] != item.fingerprint() and not _asks_the_same(item, row):
        return Change.QUESTION
    if (of_images := _change_of_images(item, row)) is not Change.NONE:
        return of_images
    return Change.LABELS if needs_labels(item, row) else Change.NONE
