"""Where the bytes of a user's file become text."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from uqkernels.errors import InputError


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"there is no file at {path}") from None


def read_text(path: Path) -> str:
    """A whole file as Excel or Notepad saves it: UTF-8, UTF-16 with its byte-order mark, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    with open_bytes(path) as file:
        decoded = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # Almost any bytes are valid Windows-1252. Another alphabet shows as runs of different accented letters and signs.
    garbled = encoding == "windows-1252" and any(len(set(run)) > 2 for run in re.findall("[\xa1-\xff]{4,}", text))
    if garbled or not encoding.startswith(("utf", "windows-1252")):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return io.StringIO(text, newline=None).read()


@contextlib.contextmanager
def open_json(path: Path) -> Iterator[IO[str]]:
    """Open JSON or JSON Lines to be read a line at a time. The standard allows only Unicode's own encodings."""
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
