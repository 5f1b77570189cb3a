"""The one writer of JSON Lines files that a command can resume, such as `run --out` and `caption --out`.

with locked(path):
    end = 0
    for row, end in FORMAT.scan(path):      # what an earlier run finished
        ...
    with appending(path, end) as write:     # drops a line that a kill cut short
        write([row])                        # on the disk when this returns
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from uqkernels.errors import InputError
from uqkernels.files.decoding import open_json
from uqkernels.files.writing import naming, real_path

Row = dict[str, Any]


def _has_more(error: Exception) -> bool:
    """Whether text follows a whole JSON value. Such a line is another tool's, and not one of ours that was torn."""
    return isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.doc[error.pos] != "\0"


@dataclass(frozen=True)
class LineFormat:
    """One kind of resumable file.

    Attributes:
        command: the command that writes it, for errors.
        first_key: the key that every row starts with. It tells our own torn line from someone else's text.
        recognises: whether a JSON object is one of this format's rows.
        version: the `version` that rows must have, if they have one.
    """

    command: str
    first_key: str
    recognises: Callable[[Row], bool]
    version: int

    def _rows(self, lines: Iterable[bytes], path: Path) -> Iterator[tuple[Row, int]]:
        offset, opening = 0, f'{{"{self.first_key}":'.encode()
        for number, line in enumerate(lines, 1):
            offset += len(line)
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                # After a power cut, the last block may be zeros.
                start = (line if number == 1 else line.rstrip(b"\0"))[: len(opening)]
                if not line.endswith(b"\n") and opening.startswith(start) and not _has_more(error):
                    return
                row = None
            if not isinstance(row, dict) or not self.recognises(row):
                raise InputError(
                    f"{path}, line {number}, is not a result of `uqkernels {self.command}`: name another file"
                )
            if (version := row.get("version", self.version)) != self.version:
                raise InputError(f"{path} has format version {version}, and this release reads {self.version}")
            yield row, offset

    def scan(self, path: Path) -> Iterator[tuple[Row, int]]:
        """Yield each row with the byte offset of its end. A last line that a kill cut short is left out."""
        with path.open("rb") as file:
            yield from self._rows(file, path)

    def read(self, path: Path) -> Iterator[Row]:
        """The rows of a file that will not be added to, and so may have been saved again in another encoding."""
        with open_json(path) as file:
            yield from (row for row, _ in self._rows((line.encode() for line in file), path))


def encode(rows: Iterable[Row]) -> bytes:
    return b"".join(json.dumps(row, allow_nan=False).encode() + b"\n" for row in rows)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the right to write `path`, or raise InputError if another process has it. Makes the folder if need be."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write lines to {path}: it is not an ordinary file")
    path.parent.mkdir(parents=True, exist_ok=True)
    target = real_path(path)  # a link and its target share one lock
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is writing {path}") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def appending(path: Path, end: int) -> Iterator[Callable[[Iterable[Row]], None]]:
    """Cut the file to its first `end` bytes, and yield a function that adds rows and waits for the disk.

    `end` is the last offset that `LineFormat.scan` gave, under the same lock.
    """
    with path.open("a+b", buffering=0) as file:
        file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # a whole row that lacks only its newline
            file.write(b"\n")

        def write(rows: Iterable[Row]) -> None:
            with naming(path):
                left = encode(rows)
                while left:
                    left = left[file.write(left) :]
                os.fsync(file.fileno())

        yield write
