"""Reads captions to measure, and annotations to measure them against, from COCO's formats and plain JSON."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from uqkernels.errors import InputError, InputWarning
from uqkernels.files import require_file
from uqkernels.files.images import read_image
from uqkernels.files.records import Fields, column_name, read_fields, read_json
from uqkernels.tlc.concepts import Concepts

if TYPE_CHECKING:
    from uqkernels.tlc.items import Example


def _id(value: int | float | str) -> str:
    """One spelling for an image's id: 42, 42.0, "000042" and "COCO_val2014_000042" all become "42"."""
    text = str(value).strip()
    number = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(\d+)(?:\.0+)?", text)
    return str(int(number[1])) if number else text


def read_id(record: Fields, name: str) -> str:
    """The id in the field `name`, in the one spelling that `_id` gives."""
    return _id(record.get(name, int, float, str))


def _file_name(path: str) -> str:
    return re.split(r"[\\/]", path)[-1]


class Captioned(NamedTuple):
    """A caption (None where the captioner abstained), with its image's id or else its file."""

    caption: str | None
    image_id: str | None
    file: str | None


def read_captions(path: Path) -> list[Captioned]:
    """Read records with `caption` and either `image_id`, as in COCO's results, or `image`, as `caption` writes."""
    every = read_fields(path, header="caption")
    rows = [row for row in every if "caption" in row or "error" not in row]
    if failed := len(every) - len(rows):
        warnings.warn(f"{path}: {failed} images that failed to be captioned are left out", InputWarning, stacklevel=2)
    return [
        Captioned(row.get("caption", str, type(None)), None, row.text("image"))
        if "image" in row and "image_id" not in row
        else Captioned(row.get("caption", str, type(None)), read_id(row, "image_id"), None)
        for row in rows
    ]


@dataclass
class Annotations:
    """The objects, reference captions and file name of each image, by its id."""

    objects: dict[str, set[str]] = field(default_factory=dict)  # every image is a key, even with no object
    references: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "Annotations":
        """Read and merge COCO instance files, COCO caption files, and JSON maps from an image to its objects."""
        merged = cls()
        for path in paths:
            content = read_json(path)
            if not isinstance(content, dict):
                raise InputError(f"{path} must be a JSON object: COCO's format, or a map from an image to its objects")
            if "annotations" in map(column_name, content):
                merged._add_coco(Fields(content, str(path)))
                continue
            for image, names in content.items():
                if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                    raise InputError(f"{path} is not in COCO's format, and its {image!r} is not a list of names")
                merged.objects.setdefault(_id(image), set()).update(names)
        return merged

    def _add_coco(self, top: Fields) -> None:
        categories = {read_id(row, "id"): row.text("name") for row in top.nested("categories")}
        for row in top.nested("images"):
            self.objects.setdefault(read_id(row, "id"), set())
            if "file_name" in row:
                self.files[read_id(row, "id")] = row.text("file_name")
        for row in top.nested("annotations"):
            objects = self.objects.setdefault(read_id(row, "image_id"), set())
            if "caption" in row:
                if text := row.get("caption", str).strip():
                    self.references[read_id(row, "image_id")].append(text)
            elif (category := read_id(row, "category_id")) in categories:
                objects.add(categories[category])
            else:
                raise InputError(f"{row.where}: category {category} is not among the file's categories")

    @functools.cached_property
    def _ids_by_file(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for image, file in self.files.items():
            ids[_file_name(file)].append(image)
        return ids

    def find(self, image_id: str | None = None, file: str | None = None) -> str:
        """The id under which an image is annotated."""
        keys = [image_id or ""]
        if file is not None:
            name = _file_name(file)
            keys = self._ids_by_file.get(name, [])
            if len(keys) > 1:
                raise InputError(f"the annotations have {len(keys)} images named {name}")
            # In a map, the key itself names the file.
            keys = keys or [key for key in (file, name, _id(Path(name).stem)) if key not in self.files]
        if (found := next((key for key in keys if key in self.objects), None)) is None:
            raise InputError(f"the annotations do not cover the image {file or image_id}")
        return found

    def truth(self, images: Sequence[str], concepts: Concepts) -> list[set[str]]:
        """The concepts in each image, by CHAIR's rule: its annotated objects, and those that its references name."""
        concept = {name: concepts.named(name) for name in set().union(*self.objects.values())}
        if concept and not any(concept.values()):
            raise InputError(f"none of the annotated objects, such as {min(concept)!r}, is among the concepts")
        return [
            {named for name in self.objects[image] if (named := concept[name])}
            | {mention.concept for text in self.references.get(image, ()) for mention in concepts.find(text)}
            for image in images
        ]

    def examples(self, folder: Path) -> list["Example"]:
        """The images that have reference captions, for training TLC-L."""
        if not self.references:
            raise InputError("the annotations hold no captions")
        for image in self.references:
            if image not in self.files:
                raise InputError(f"image {image} has captions, and no file_name under 'images'")
            require_file(folder / self.files[image], "image")
        from uqkernels.tlc.items import Example  # after the checks, because it loads torch

        files = {image: folder / self.files[image] for image in self.references}
        return [
            Example(self.files[image], functools.partial(read_image, files[image]), references, files[image])
            for image, references in self.references.items()
        ]
