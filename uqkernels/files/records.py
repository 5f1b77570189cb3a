"""The one reader of JSON, JSON Lines, CSV and Excel files, for every command.

    for where, value in read_records(Path("questions.csv"), header="question"):
        print(where, named_fields(value))       # line 2 {'image': 'cat.png', 'question': 'What is this?'}

A fault in the whole file raises InputError. A fault in one record does not: the error takes the place of the
record's value, so that `run` can note it and go on. `read_fields` is for callers that stop at the first fault.
"""

import csv
import io
import itertools
import json
import re
import reprlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uqkernels.errors import InputError, InputWarning
from uqkernels.files.decoding import open_json, read_text
from uqkernels.files.delimited import Cells, delimited_rows
from uqkernels.files.sheets import workbook_rows

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOK_SUFFIXES)
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARACTERS = 10_000


class Record(NamedTuple):
    """`where` is such as "line 3". `value` is what stands there, or an InputError that says why it is unreadable."""

    where: str
    value: Any


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json.loads` alone would silently keep the last of two equal names."""
    if len(fields := dict(pairs)) < len(pairs):
        raise InputError(f"the name {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return fields


def _parse(text: str) -> Any:
    """`json.loads`, whose every failure is a JSONDecodeError."""
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError:
        raise
    except InputError as error:
        raise json.JSONDecodeError(str(error), text, 0) from None
    except (RecursionError, ValueError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
        raise json.JSONDecodeError(reason, text, 0) from None


def read_json(path: Path) -> Any:
    """The content of a file that is one JSON value."""
    with open_json(path) as file:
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


def _joined(name: str) -> str:
    """A heading such as "image id" stands for the column image_id."""
    return name.replace(" ", "_")


def _is_header(cells: Iterable[str], column: str) -> bool:
    names = [_joined(column_name(cell)) for cell in cells]
    return _joined(column) in names and sum(map(bool, names)) > 1


def _table(rows: Iterable[Cells], path: Path, separator: str | None = None) -> Iterator[Record]:
    """The rows under the header, which is the first. Empty rows, repeats of it and a closing ``` are skipped."""
    header = next(rows := iter(rows)).cells
    names = [column_name(name) for name in header if name.strip()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{path} has two columns named {min(repeated)!r}")
    for number, cells, fault in rows:
        if not fault and (cells in (header, ["```"]) or not any(map(str.strip, cells))):
            continue
        if separator and "".join(cells[len(header) :]).strip():
            fault = f"it has more cells than the header: text with {separator!r} needs quotes"
        padded = cells if separator else itertools.chain(cells, itertools.repeat(""))  # a workbook stores no empty cell
        fields = {name: cell for name, cell in zip(header, padded, strict=False) if name.strip()}
        yield Record(f"{'line' if separator else 'row'} {number}", InputError(fault) if fault else fields)


def _delimited(lines: list[str], path: Path, columns: Sequence[str]) -> Iterator[Record] | None:
    top = [line[:_HEADER_WITHIN_CHARACTERS] for line in lines[:_HEADER_WITHIN_LINES]]
    for column, (index, line), separator in itertools.product(columns, enumerate(top), _SEPARATORS):
        if _is_header(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), column):
            return _table(delimited_rows(lines[index:], separator, index + 1, path), path, separator)
    return None


def _workbook(path: Path, columns: Sequence[str], sheet: str | None) -> Iterator[Record] | None:
    sheets = workbook_rows(path)
    if sheet is not None and sheet not in sheets:
        raise InputError(f"{path} has no sheet {sheet!r}: it has {', '.join(sheets)}")
    for column in columns:
        tables: dict[str, list[Cells]] = {}
        for name, rows in sheets.items():
            found = (index for index, row in enumerate(rows[:_HEADER_WITHIN_LINES]) if _is_header(row.cells, column))
            if sheet in (None, name) and (start := next(found, None)) is not None:
                tables[name] = rows[start:]
        if tables:
            first, *others = tables
            if others:
                message = f"{path}: the sheet {first!r} was read, and not {', '.join(map(repr, others))}"
                warnings.warn(message, InputWarning, stacklevel=2)
            return _table(tables[first], path)
    return None


def _json_records(lines: Iterator[str], path: Path) -> Iterator[Record]:
    top = []
    for line in lines:
        top.append(line)
        if line.strip():
            break
    lines = itertools.chain(top, lines)
    is_one_value = path.suffix.lower() == ".json" or "".join(top).lstrip().startswith("[")
    return _json("".join(lines), path) if is_one_value else _json_lines(lines)


def read_records(
    path: Path, header: str | Sequence[str], advice: str = "", sheet: str | None = None
) -> Iterator[Record]:
    """Yield a file's records. JSON Lines is read a line at a time, and the other formats whole.

    A name that ends in one of `TABLE_SUFFIXES` is a table, unless the file holds JSON. Any other name is JSON or JSON
    Lines. A text file is read once from start to end, so it may be a pipe.

    Args:
        header: a column that a table must have, in lower case, or several of which it must have one. The header row
            and the separator are found by it, so a title may stand above the header.
        advice: the end of the error's message when no row has that column.
        sheet: a workbook's sheet. The default is the first that has the header.
    """
    columns, suffix = [header] if isinstance(header, str) else header, path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        with open_json(path) as file:
            yield from _json_records(file, path)
        return
    if suffix in _WORKBOOK_SUFFIXES:
        records = _workbook(path, columns, sheet)
    else:
        if not (text := read_text(path)):
            raise InputError(f"{path} is empty")
        lines = io.StringIO(text).readlines()
        records = _json_records(iter(lines), path) if _JSON_START.match(text) else _delimited(lines, path, columns)
    if records is None:
        raise InputError(f"{path} has no header with a {columns[0]!r} column{advice}")
    yield from records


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
            named = named_fields(value)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        self.values, self.where = {_joined(name): field for name, field in named.items()} | named, where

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


def read_fields(path: Path, header: str | Sequence[str], advice: str = "") -> list[Fields]:
    """All of `read_records`, refusing a file that is empty or has one unreadable record."""
    records = [Fields(value, f"{path}, {where}") for where, value in read_records(path, header, advice)]
    if not records:
        raise InputError(f"{path} is empty")
    return records
