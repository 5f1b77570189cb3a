"""Where the bytes of a user's file become text."""

import contextlib
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from uqkernels.errors import InputError, InputWarning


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
        if not (content := file.read()):
            raise InputError(f"{path} is empty")
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    encoding = decoded.original_encoding or "utf-8"
    if decoded.contains_replacement_characters or not encoding.startswith(("utf", "windows-1252")):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    if encoding == "windows-1252":
        message = f"{path} is not UTF-8, and was read as Windows-1252. If it is in another encoding, save it as UTF-8"
        warnings.warn(message, InputWarning, stacklevel=2)
    return io.StringIO(decoded.unicode_markup, newline=None).read()


@contextlib.contextmanager
def open_json(path: Path) -> Iterator[IO[str]]:
    """Open JSON or JSON Lines to be read a line at a time. The standard allows only Unicode's own encodings."""
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
