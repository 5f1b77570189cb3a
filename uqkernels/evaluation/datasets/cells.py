"""Converts a record's fields to the types that an `Item` needs.

Each function also accepts its type written out as text, because that is all that a CSV file has. `name` is the
column's name, for errors.
"""

import ast
import contextlib
import datetime
import json
import math
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Box
from uqkernels.fields.shape import Shape
from uqkernels.wording import LETTERS, chosen, normalise

_FLAGS = dict.fromkeys(("true", "1", "1.0", "yes", "y"), True) | dict.fromkeys(("false", "0", "0.0", "no", "n"), False)


def _shown(value: Any) -> str:
    whole = repr(value)
    return whole if len(whole) <= 40 else whole[:40] + "..."


def is_empty(value: Any) -> bool:
    """Whether a cell is null, blank or NaN, which is how pandas writes an empty one."""
    blank = isinstance(value, str) and not value.strip()
    return value is None or blank or (isinstance(value, float) and math.isnan(value))


def text(value: Any, name: str) -> str:
    if is_empty(value):
        raise InputError(f"it has no {name!r}")
    if not isinstance(value, str | int | float):
        raise InputError(f"{name!r} must be text, not {_shown(value)}")
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{name!r} holds half of a Unicode surrogate pair") from None
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()


def flag(value: Any, name: str) -> bool:
    if (found := _FLAGS.get(text(value, name).lower())) is None:
        raise InputError(f"{name!r} must be true or false, not {_shown(value)}")
    return found


def listed(value: Any, name: str) -> list[Any]:
    """A cell as a list. It may hold a list, a list written out in JSON or Python, or a single value."""
    if not (isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]")):
        return [] if is_empty(value) else list(value) if isinstance(value, list | tuple) else [value]
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    # Python would join NumPy's ['a' 'b'] into one string.
    if "' '" not in value and "'\n '" not in value:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(value.strip()))
    raise InputError(f'{name!r} must be a list such as ["a", "b"], not {_shown(value)}')


def texts(value: Any, name: str) -> tuple[str, ...]:
    """A cell as a tuple of texts. An entry may be `{"answer": text}`, as in VQA's files."""
    values = (x["answer"] if isinstance(x, dict) and "answer" in x else x for x in listed(value, name))
    return tuple(text(x, name) for x in values if not is_empty(x))


def fields(value: Any) -> dict[str, str | None]:
    """A cell's object from a field's name to its true value. A list of names gives fields with no true value."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f'\'fields\' must be JSON such as {{"total": "9.50"}}, not {_shown(value)}') from None
    if isinstance(value, list) and value and all(isinstance(pair, tuple) for pair in value):  # a map in Parquet
        value = dict(value)
    names = Shape.of(list(value) if isinstance(value, dict) else value or []).names

    def one(name: str) -> str | None:
        truth = value[name] if isinstance(value, dict) else None
        if isinstance(truth, datetime.date | Decimal):  # as Parquet's types arrive
            truth = str(truth).removesuffix(" 00:00:00")
        return ("" if isinstance(truth, str) else None) if is_empty(truth) else text(truth, name)

    return {name: one(name) for name in names}


def images(value: Any, *folders: Path) -> tuple[Path | bytes, ...]:
    """A cell's images, as paths or encoded files. A relative path is looked for in each of `folders`."""

    def one(image: Any) -> Path | bytes:
        if isinstance(image, dict):  # as Hugging Face stores one
            image = image.get("bytes") or image.get("path")
        if isinstance(image, bytes):
            return image
        if not isinstance(image, str) or not image.strip() or "\0" in image:
            raise InputError(f"an image must be a path or embedded bytes, not {_shown(image)}")
        if image.startswith(("http://", "https://", "data:")):
            raise InputError(f"the image {_shown(image)} is an address: download it, and give its path")
        paths = [folder / name for folder in folders for name in (image.strip().replace("\\", "/"), image)]
        with contextlib.suppress(OSError, ValueError):
            return next((path for path in paths if path.is_file()), paths[0])
        return paths[0]

    if not (found := tuple(map(one, listed(value, "image")))):
        raise InputError("it has no 'image'")
    return found


def boxes(value: Any, corners: bool) -> tuple[Box, ...]:
    """A cell's box, or list of boxes, as corners. The cell has [x, y, width, height] unless `corners` is set."""
    given = listed(value, "boxes")
    try:
        lists = [given] if given and not isinstance(given[0], list | tuple) else given
        numbers = [(float(a), float(b), float(c), float(d)) for a, b, c, d in lists]
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"each box must be four numbers, not {_shown(value)}") from None
    if not all(math.isfinite(x) for box in numbers for x in box):
        raise InputError(f"each box must be four finite numbers, not {_shown(value)}")
    return tuple(box if corners else (box[0], box[1], box[0] + box[2], box[1] + box[3]) for box in numbers)


def among(answers: Sequence[str], choices: Sequence[str]) -> tuple[str, ...]:
    """Replace each accepted answer with the choice that it names, by its text or else by its letter."""
    if not 2 <= len(choices) <= len(LETTERS):
        raise InputError(f'\'choices\' must be a list of 2 to {len(LETTERS)}, such as ["cat", "dog"]')

    def one(answer: str) -> str:
        same = [choice for choice in choices if normalise(choice) == normalise(answer)]
        if answer in choices or same:
            return answer if answer in choices else same[0]
        if (index := chosen(answer, choices)) is None:
            raise InputError(f"the answer {_shown(answer)} is neither one of the choices nor its letter")
        return choices[index]

    return tuple(map(one, answers))
