"""The file of `caption --out`: one JSON line for each photo, or for each page of a document.

A row holds a hash of its image, and is made again when that changes. The first release's rows hold none, so each is
made again once. If it comes out the same it stays as it is, and the hidden file `.NAME.checked` keeps the hash for it.
"""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from uqkernels.errors import InputError
from uqkernels.files import lines, older_formats
from uqkernels.files.images import file_hash, picture_hash
from uqkernels.files.lines import Row
from uqkernels.files.writing import real_path, write_file

FORMAT = lines.LineFormat(
    "caption",
    first_key="image",
    recognises=lambda row: isinstance(row.get("image"), str) and isinstance(row.get("settings"), dict),
    version=1,
)
_CHECKED = lines.LineFormat("caption", "row", lambda row: row.keys() >= {"row", "image"}, version=1)
_FILE_OPTIONS = ("estimator", "concepts")
_PATH_OPTIONS = (*_FILE_OPTIONS, "model", "itm")


def place(path: str | Path) -> Path:
    """One spelling of a path. A link to an image is not followed, since `chair` finds the image by the link's name."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


def _mark(row: Row) -> str:
    return hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()[:16]


class Stored(NamedTuple):
    """What is kept in memory of a caption's row. `mark` tells it from the others, and `hash` is of its image.

    A row with no hash has what it `said` instead.
    """

    image: str
    page: int
    mark: str
    hash: str | None
    said: Row | None


def _said(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in ("image", "settings", "version")}


class CaptionFile:
    """What an earlier run left in `path`, checked against this run's `settings`: its options, as text."""

    def __init__(self, path: Path, settings: dict[str, str]) -> None:
        self.path, self.settings = path, settings
        self._hashes = {name: file_hash(Path(settings[name])) for name in _FILE_OPTIONS if name in settings}
        self.captions: list[Stored] = []
        self.end, self._has_errors = 0, False
        self._checked = (target := real_path(path)).with_name(f".{target.name}.checked")
        self._checked_end = 0
        self._unsure: dict[tuple[Path, int], Stored] = {}
        self._outdated: set[str] = set()

    def read(self) -> None:
        """Raises InputError if the file is not ours, or was made under other settings."""
        self.captions, self.end, self._has_errors = [], 0, False
        checked = {}
        for row, self._checked_end in _CHECKED.scan(self._checked) if self._checked.is_file() else ():  # noqa: B020
            checked[row["row"]] = row["image"]
        for row, self.end in FORMAT.scan(self.path) if self.path.is_file() else ():  # noqa: B020
            if "error" in row:
                self._has_errors = True
            elif changed := next((x for x in sorted(row["settings"] | self.settings) if self._differs(x, row)), None):
                option = changed.replace("_", "-").replace("-args", "-arg")
                raise InputError(f"{self.path} holds captions made with another --{option}: name another file")
            else:
                known = row.get("hashes", {}).get("image") or checked.get(_mark(row))
                self.captions.append(
                    Stored(row["image"], row.get("page", 1), _mark(row), known, None if known else _said(row))
                )

    def _differs(self, name: str, row: Row) -> bool:
        stored, given = row["settings"].get(name), self.settings.get(name)
        if name in self._hashes and name in row.get("hashes", ()):
            return row["hashes"][name] != self._hashes[name]
        return stored != given and not (name in _PATH_OPTIONS and stored and given and place(stored) == place(given))

    def pages_done(self, images: Sequence[Path]) -> dict[Path, set[int]]:
        """The pages of each image that are known to have a caption of what they show now.

        A row is found by its path however that is spelt, or, if the folder has moved, by its file's name and content.
        """
        by_name: dict[str, list[Stored]] = {}
        for row in self.captions:
            by_name.setdefault(Path(row.image).name, []).append(row)
        done: dict[Path, set[int]] = {image: set() for image in images}
        for image in (image for image in images if image.name in by_name):
            now = picture_hash(image)
            for row in by_name[image.name]:
                same_place = place(row.image) == place(image)
                if row.hash == now and (same_place or not Path(row.image).exists()):
                    done[image].add(row.page)
                elif same_place and (row.hash is None or f"{row.hash}+" == now):  # see `picture_hash`
                    self._unsure[image, row.page] = row
                elif same_place and now is not None:
                    self._outdated.add(row.mark)
        return done

    def _drop(self, marks: Collection[str], retried: Sequence[Path] | None = None) -> None:
        places = set(map(place, retried or ()))

        def is_kept(row: Row) -> bool:
            if "error" in row and retried is not None:
                return place(row["image"]) not in places and Path(row["image"]).exists()
            return _mark(row) not in marks

        write_file(self.path, content := lines.encode(filter(is_kept, FORMAT.read(self.path))))
        self.end = len(content)

    def drop_outdated(self, retried: Sequence[Path]) -> None:
        """Remove the captions of images that have changed, and the errors of those that are `retried` or gone."""
        if self._has_errors or self._outdated:
            self._drop(self._outdated, retried)

    def add(self, image: Path, record: Row) -> bool:
        """Write the row for one of `image`'s records. False if an unhashed row has just that caption already."""
        now = None if "error" in record else picture_hash(image)
        if now and (earlier := self._unsure.pop((image, record.get("page", 1)), None)):
            if older_formats.is_same_caption(earlier.said, _said(record)):
                with lines.appending(self._checked, self._checked_end) as write:
                    write([{"row": earlier.mark, "image": now, "version": _CHECKED.version}])
                self._checked_end = self._checked.stat().st_size
                return False
            self._drop({earlier.mark})
        hashes = {} if "error" in record else {"hashes": {"image": now, **self._hashes}}
        with lines.appending(self.path, self.end) as write:
            write([{**record, "settings": self.settings, **hashes, "version": FORMAT.version}])
        self.end = self.path.stat().st_size
        return True
