"""The file of `caption --out`: one JSON line for each photo, or for each page of a document."""

import os
from collections.abc import Sequence
from pathlib import Path

from uqkernels.errors import InputError
from uqkernels.files import lines
from uqkernels.files.lines import Row
from uqkernels.files.writing import write_file
from uqkernels.images import file_hash

FORMAT = lines.LineFormat(
    "caption",
    first_key="image",
    recognises=lambda row: isinstance(row.get("image"), str) and isinstance(row.get("settings"), dict),
    version=1,
)
_FILE_OPTIONS = ("estimator", "concepts")
_PATH_OPTIONS = (*_FILE_OPTIONS, "model", "itm")


def place(path: str | Path) -> Path:
    """One spelling of a path. A link to an image is not followed, since `chair` finds the image by the link's name."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


class CaptionFile:
    """What an earlier run left in `path`, checked against this run's `settings`: its options, as text."""

    def __init__(self, path: Path, settings: dict[str, str]) -> None:
        self.path, self.settings = path, settings
        self._hashes = {name: file_hash(Path(settings[name])) for name in _FILE_OPTIONS if name in settings}
        self.captions: list[Row] = []
        self.end, self._has_errors = 0, False

    def read(self) -> None:
        """Raises InputError if the file is not ours, or was made under other settings."""
        self.captions, self.end, self._has_errors = [], 0, False
        for row, self.end in FORMAT.scan(self.path) if self.path.is_file() else ():  # noqa: B020
            if "error" in row:
                self._has_errors = True
            elif changed := next((x for x in sorted(row["settings"] | self.settings) if self._differs(x, row)), None):
                option = changed.replace("_", "-").replace("-args", "-arg")
                raise InputError(f"{self.path} holds captions made with another --{option}: name another file")
            else:
                self.captions.append({name: row[name] for name in ("image", "page", "hashes") if name in row})

    def _differs(self, name: str, row: Row) -> bool:
        stored, given = row["settings"].get(name), self.settings.get(name)
        if name in self._hashes and name in row.get("hashes", ()):
            return row["hashes"][name] != self._hashes[name]
        return stored != given and not (name in _PATH_OPTIONS and stored and given and place(stored) == place(given))

    def pages_done(self, images: Sequence[Path]) -> dict[Path, set[int]]:
        """The pages of each image that have a caption. Raises InputError if such an image has changed since.

        A row is found by its path however that is spelt, or, if the folder has moved, by its file's name and content.
        """
        by_name: dict[str, list[Row]] = {}
        for row in self.captions:
            by_name.setdefault(Path(row["image"]).name, []).append(row)
        done: dict[Path, set[int]] = {image: set() for image in images}
        for image in (image for image in images if image.name in by_name):
            now = file_hash(image)
            for row in by_name[image.name]:
                then, same_place = row.get("hashes", {}).get("image"), place(row["image"]) == place(image)
                if same_place and then not in (None, now):
                    raise InputError(f"cannot resume {self.path}: {image} has changed. Use another --out")
                if same_place or (then == now and not Path(row["image"]).exists()):
                    done[image].add(row.get("page", 1))
        return done

    def drop_errors(self, retried: Sequence[Path]) -> None:
        """Remove the error rows of the images that are about to be tried again, and of those that are gone."""
        if self._has_errors:
            places = set(map(place, retried))
            content = lines.encode(
                row
                for row in FORMAT.read(self.path)
                if "error" not in row or (place(row["image"]) not in places and Path(row["image"]).exists())
            )
            write_file(self.path, content)
            self.end = len(content)

    def stamp(self, image: Path, record: Row) -> Row:
        """The row for one of `image`'s records."""
        hashes = {} if "error" in record else {"hashes": {"image": file_hash(image), **self._hashes}}
        return {**record, "settings": self.settings, **hashes, "version": FORMAT.version}
