"""Guards the files that a command writes: it replaces only an empty file or one of its own kind, unless told to."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError

_HEAD_BYTES = 4096


def add_overwrite_option(parser: Any, meaning: str = "replace the output file even if it is of another kind") -> None:
    parser.add_argument("--overwrite", action="store_true", help=meaning)


def starts_with_mark(*marks: bytes) -> Callable[[Path], bool]:
    """A test of whether one of `marks` stands near a file's start."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return any(mark in head for mark in marks)

    return is_ours


def refuse_inputs(path: Path, what: str, inputs: Iterable[Any]) -> None:
    """Refuse an output that is a folder or one of the command's `inputs`, among which None is skipped."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and {what} needs a file's name")
    for given in filter(None, inputs) if path.exists() else ():
        if os.path.exists(given) and path.samefile(given):
            raise InputError(f"{what} would overwrite {given}")


def check(
    args: argparse.Namespace, path: Path, what: str, is_ours: Callable[[Path], bool], inputs: Iterable[Any]
) -> None:
    """Refuse an output before any work is done. `what` is such as "the report". No option lets it be an input."""
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} to write {what} in")
    refuse_inputs(path, what, inputs)
    if path.is_file() and path.stat().st_size and not args.overwrite and not is_ours(path):
        raise InputError(f"{what} would overwrite {path}, a file of another kind: name another, or pass --overwrite")
