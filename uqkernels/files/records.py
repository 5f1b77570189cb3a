"""The one reader of JSON, JSON Lines and CSV, for every command.

    for where, value in read_records(Path("questions.csv"), header="question"):
        print(where, named_fields(value))       # line 2 {'image': 'cat.png', 'question': 'What is this?'}

A fault in the whole file raises InputError. A fault in one record does not: the error takes the place of the
record's value, so that `run` can note it and go on. `read_fields` is for callers that stop at the first fault.
"""

import contextlib
import csv
import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from uqkernels.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARACTERS = 10_000


class Record(NamedTuple):
    """`where` is such as "line 3". `value` is what stands there, or an InputError that says why it is unreadable."""

    where: str
    value: Any


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a user's text file. This is the one place where bytes become text."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"there is no file at {path}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _parse(text: str) -> Any:
    """`json.loads`, whose every failure is a JSONDecodeError."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
        raise json.JSONDecodeError(reason, text, 0) from None


def read_json(path: Path) -> Any:
    """The content of a file that is one JSON value."""
    with open_text(path) as file:
        try:
            return _parse(file.read())
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                value = _parse(line)
            except json.JSONDecodeError as error:
                value = InputError(f"it is not valid JSON ({error.msg})")
            yield Record(f"line {number}", value)


def _json(text: str, path: Path) -> Iterator[Record]:
    """A list of records, an object of records by id, one record, or JSON Lines under another name."""
    try:
        content = _parse(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path} is not valid JSON: {error}") from None
        return _json_lines(text.split("\n"))
    if isinstance(content, dict) and all(isinstance(value, dict) for value in content.values()):
        content = [{"id": key, **value} for key, value in content.items()]
    values = content if isinstance(content, list) else [content]
    return (Record(f"entry {number}", value) for number, value in enumerate(values, 1))


def column_name(name: Any) -> str:
    """The form in which names are compared: in lower case, with no space round them."""
    return str(name).strip().lower()


def _find_header(lines: Iterable[str], column: str) -> tuple[int, str] | None:
    """The index of the first line that has `column` among other cells, and the separator that shows it."""
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        reader = csv.reader([line[:_HEADER_WITHIN_CHARACTERS]], delimiter=separator, skipinitialspace=True)
        cells = [column_name(cell) for cell in next(reader, [])]
        if column in cells and sum(map(bool, cells)) > 1:
            return index, separator
    return None


def _table(lines: Iterator[str], path: Path, column: str, advice: str) -> Iterator[Record]:
    """The rows under the header. A title above it, empty rows and repeats of the header are skipped."""
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if (found := _find_header(top, column)) is None:
        raise InputError(f"{path} has no header with a {column!r} column{advice}")
    above, separator = found
    reader = csv.reader(itertools.chain(top[above:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        names = [column_name(name) for name in header if name.strip()]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise InputError(f"{path} has two columns named {min(repeated)!r}")
        for cells in reader:
            if cells == header or not "".join(cells).strip():
                continue
            value: Any = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
            if "".join(cells[len(header) :]).strip():
                value = InputError(f"it has more cells than the header: text with {separator!r} needs quotes")
            yield Record(f"line {above + reader.line_num}", value)
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num}, is not valid CSV: {error}") from None


def read_records(path: Path, header: str, advice: str = "") -> Iterator[Record]:
    """Yield a file's records. JSON Lines and CSV are read a line at a time.

    A name that ends in .csv or .tsv is a table, unless the file holds JSON objects. Any other name is JSON or JSON
    Lines. The file is read once from start to end, so it may be a pipe.

    Args:
        header: a column that a table must have, in lower case. The header row and the separator are found by it.
        advice: the end of the error's message when no row has that column.
    """
    with open_text(path) as file:
        top = []
        for line in file:
            top.append(line)
            if line.strip():
                break
        lines, first, suffix = itertools.chain(top, file), "".join(top).lstrip()[:1], path.suffix.lower()
        if suffix in TABLE_SUFFIXES and first != "{":
            yield from _table(lines, path, header, advice)
        elif suffix == ".json" or first == "[":
            yield from _json("".join(lines), path)
        else:
            yield from _json_lines(lines)


def named_fields(value: Any) -> dict[str, Any]:
    """A record's fields under their `column_name`. Raises InputError if the record is unreadable or has no names."""
    if not isinstance(value, dict):
        raise value if isinstance(value, InputError) else InputError("it is not an object with named fields")
    fields = {column_name(name): field for name, field in value.items()}
    if len(fields) < len(value):
        raise InputError("two of its names differ only in letter case")
    return fields


class Fields:
    """Typed access to one record. Every error says where the record stands, such as "pairs.jsonl, line 3"."""

    def __init__(self, value: Any, where: str) -> None:
        try:
            self.values = named_fields(value)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        self.where = where

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, *kinds: type) -> Any:
        """The field `name`, which must be of one of these types."""
        if name not in self.values:
            raise InputError(f"{self.where} has no {name!r}")
        if not isinstance(self.values[name], kinds):
            raise InputError(f"{self.where}: {name!r} cannot be {reprlib.repr(self.values[name])}")
        return self.values[name]

    def text(self, name: str) -> str:
        """The field `name`, which must be text that is not blank."""
        if not (value := self.get(name, str).strip()):
            raise InputError(f"{self.where}: {name!r} is empty")
        return value

    def nested(self, name: str) -> Iterator["Fields"]:
        """The records in the list `name`, or none if there is no such field."""
        values = self.get(name, list) if name in self else ()
        return (Fields(value, f"{self.where}, {name}[{index}]") for index, value in enumerate(values))


def read_fields(path: Path, header: str, advice: str = "") -> list[Fields]:
    """All of `read_records`, refusing a file that is empty or has one unreadable record."""
    records = [Fields(value, f"{path}, {where}") for where, value in read_records(path, header, advice)]
    if not records:
        raise InputError(f"{path} is empty")
    return records
