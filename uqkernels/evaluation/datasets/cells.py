"""Converts a record's fields to the types that an `Item` needs.

Each function also accepts its type written out as text, because that is all that a CSV file has. `name` is the
column's name, for errors.
"""

import ast
import contextlib
import datetime
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Box
from uqkernels.scoring.fields.shape import Shape
from uqkernels.text.wording import LETTERS, chosen

_FLAGS = dict.fromkeys(("true", "1", "1.0", "yes", "y"), True) | dict.fromkeys(("false", "0", "0.0", "no", "n"), False)
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!")
_LIST = re.compile(r"""\s*(\[.*\]|\((['"]).*\2\s*,(.*['"])?\))\s*""", re.S)
# Strings, bare words and punctuation. What NumPy wraps them in, as in array([1], dtype=int8), is no piece.
_PIECE = re.compile(
    r""",\s*dtype=[^)]*|(?:array|np\.\w+)(?=\()|(?P<piece>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+|\S)"""
)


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
    if isinstance(value, datetime.date | datetime.time):  # as Parquet's types arrive
        value = str(value).removesuffix(" 00:00:00")
    elif isinstance(value, float | Decimal):  # never with an exponent
        value = f"{value:f}" if isinstance(value, Decimal) else f"{Decimal(repr(value)):f}".removesuffix(".0")
    if not isinstance(value, str | int):
        raise InputError(f"{name!r} must be text, not {_shown(value)}")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise InputError(f"{name!r} holds half of a Unicode surrogate pair") from None
    return unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").rstrip("\0").strip()


def model_text(value: Any, name: str) -> str:
    """`text` for a cell that the model reads. A small number keeps its exponent, as in stored results' prompts."""
    is_fraction = isinstance(value, float) and not is_empty(value) and not value.is_integer()
    return text(str(value) if is_fraction else value, name)


def flag(value: Any, name: str) -> bool:
    if (found := _FLAGS.get(text(value, name).lower())) is None:
        raise InputError(f"{name!r} must be true or false, not {_shown(value)}")
    return found


def _python_value(written: str) -> Any:
    """Read a value as Python or NumPy prints it. NumPy has no commas, and to Python ['a' 'b'] is one string."""
    pieces = [""]
    for found in _PIECE.finditer(written):
        piece = found["piece"] or ""
        if piece and piece[0] not in "]}),:" and pieces[-1][-1:] not in "[{(,:":
            pieces.append(",")
        pieces += ["None" if piece == "nan" else piece] if piece else []
    return ast.literal_eval("".join(pieces))


def _written_out(written: str) -> Any:
    """The value that `written` is in JSON, Python or NumPy. None if it is none."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(written)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _python_value(written)
    return None


def listed(value: Any, name: str) -> list[Any]:
    """A cell as a list. It may hold a list, a list written out in JSON, Python or NumPy, or a single value."""
    if not (isinstance(value, str) and _LIST.fullmatch(value)):
        return [] if is_empty(value) else list(value) if isinstance(value, list | tuple) else [value]
    values = _written_out(value)
    if isinstance(values, list | tuple) and ... not in values:  # NumPy leaves out the middle of a long list
        return list(values)
    raise InputError(f'{name!r} must be a list such as ["a", "b"], not {_shown(value)}')


def choices(value: Any) -> tuple[str, ...]:
    """A cell's choices. An empty one stays, so that the others keep their letters."""
    return tuple("" if is_empty(choice) else model_text(choice, "choices") for choice in listed(value, "choices"))


def texts(value: Any, name: str) -> tuple[str, ...]:
    """A cell as a tuple of texts. An entry may be `{"answer": text}`, as in VQA's files."""
    if value in _SPREADSHEET_ERRORS:
        raise InputError(f'{name!r} holds a spreadsheet\'s error: if it is the true answer, write ["{value}"]')
    values = (x["answer"] if isinstance(x, dict) and "answer" in x else x for x in listed(value, name))
    return tuple(text(x, name) for x in values if not is_empty(x))


def fields(value: Any) -> dict[str, str | None]:
    """A cell's object from a field's name to its true value. A list of names gives fields with no true value."""
    if isinstance(value, str):
        if (found := _written_out(value)) is None:
            raise InputError(f'\'fields\' must be JSON such as {{"total": "9.50"}}, not {_shown(value)}')
        value = found
    if isinstance(value, list) and value and all(isinstance(pair, tuple) for pair in value):  # a map in Parquet
        value = dict(value)
    names = Shape.of(list(value) if isinstance(value, dict) else value or []).names

    def one(name: str) -> str | None:
        truth = value[name] if isinstance(value, dict) else None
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
        if answer in choices:
            return answer
        if (index := chosen(answer, choices)) is None:
            raise InputError(f"the answer {_shown(answer)} is neither one of the choices nor its letter")
        return choices[index]

    return tuple(map(one, answers))
