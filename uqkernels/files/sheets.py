"""Splits a table into rows of cells: delimited text by the `csv` module, and an Excel workbook by openpyxl."""

import contextlib
import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from uqkernels.errors import InputError, InputWarning
from uqkernels.files.decoding import open_bytes

MAX_UNPACKED_BYTES = 100 << 20  # of a workbook's sheets and strings. Its pictures are never unpacked
MAX_CELLS = 5_000_000  # of a workbook, with the empty ones before each row's last
_NEVER_READ = "xl/media/"
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # in a number format: text, padding, colours and locales


class Cells(NamedTuple):
    """One row. `fault` says why it cannot be used."""

    number: int
    cells: list[str]
    fault: str | None = None


def _split(lines: Sequence[str], separator: str, first: int, **dialect: Any) -> Iterator[Cells]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, **dialect)
    try:
        for cells in reader:
            yield Cells(first + reader.line_num - 1, cells)
    except csv.Error as error:
        raise InputError(f"line {first + reader.line_num - 1}, is not valid CSV: {error}") from None


def delimited_rows(lines: Sequence[str], separator: str, first: int, path: Path) -> Iterator[Cells]:
    """The rows of `lines`, which start with the header, at line number `first`.

    Spreadsheets quote the cells of a TSV file, and most other programs do not. Its quotes are plain text when each line
    is a row by itself, and reading them as quoting would fail or would swallow a tab. So they are when quoting
    would swallow whole rows.
    """
    most = lines[0].count(separator)
    lines_are_rows = all(line.count(separator) >= 1 for line in lines if line.strip()) and not any(
        line.rstrip(f" \n{separator}").count(separator) > most for line in lines
    )
    may_be_unquoted = lines_are_rows and separator in "\t|"
    try:
        swallowed = [row for row in _split(lines, separator, first) if any(separator in cell for cell in row.cells)]
    except InputError as error:
        if not may_be_unquoted:
            raise InputError(f"{path}, {error}") from None
        return _split(lines, separator, first, quoting=csv.QUOTE_NONE)
    # Two stray quotes in one column enclose just as many separators as the rows between them have.
    whole_rows = any(cell.count(separator) == most * cell.count("\n") > 0 for row in swallowed for cell in row.cells)
    if (swallowed and may_be_unquoted) or (whole_rows and separator == "\t"):
        return _split(lines, separator, first, quoting=csv.QUOTE_NONE)
    suspect = lines_are_rows or whole_rows or separator == "\t"
    if suspect and (joined := next((row for row in swallowed if "\n" in "".join(row.cells)), None)):
        message = f"{path}, line {joined.number}: a quoted cell runs over lines that look like rows. Is a quote stray?"
        warnings.warn(message, InputWarning, stacklevel=2)
    return _split(lines, separator, first)


def _moment(value: datetime.date | datetime.time | datetime.timedelta, codes: str) -> str:
    """A date or a time without the parts that Excel made up, such as the day of "May 2018" or the seconds of 10:30."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if seconds or "s" in codes else "")
    if isinstance(value, datetime.time):
        hour, half = (value.hour % 12 or 12, f" {value:%p}") if "am/pm" in codes else (value.hour, "")
        clock = f"{hour}:{value:%M:%S}"
        if "h" not in codes and not value.hour:  # minutes and seconds
            return clock.removeprefix("0:")
        return (clock if "s" in codes else clock.removesuffix(":00")) + half
    if isinstance(value, datetime.datetime) and value.time() != datetime.time():
        return f"{value.date()} {_moment(value.time(), codes + 'h')}"
    if "mmm" in codes and ("d" in codes) != ("y" in codes):
        return f"{value.day} {value:%B}" if "d" in codes else f"{value:%B %Y}"
    return f"{value:%Y-%m-%d}"


def _shown(cell: Any) -> str:
    """A cell as text. A number keeps its precision, and its percent sign or leading zeros if its format has them."""
    value = cell.value
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value).replace("_x000D_", "\r")  # openpyxl leaves that escape in
    shape = cell.number_format or ""
    codes = _LITERALS.sub("", shape).lower()
    if not isinstance(value, int | float):
        return _moment(value, codes)
    number = Decimal(f"{value:.15g}")  # Excel shows 15 digits
    if "%" in codes:
        return f"{(100 * number).normalize():f}%"
    text = str(value) if isinstance(value, int) else f"{number:f}"
    return text.zfill(len(shape)) if re.fullmatch("0+", shape) else text


def _sheet_rows(values: Any, formulas: Any) -> Iterator[tuple[Cells, int]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # the size that a file declares is often wrong
    for number, (row, written) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        pairs = zip(row, written, strict=True)
        uncomputed = any(cell.value is None and cell.data_type == "n" and own.data_type == "f" for cell, own in pairs)
        fault = "it has a formula that was never computed: open the workbook and save it" if uncomputed else None
        yield Cells(number, list(map(_shown, row)), fault), max(len(row), 1)


def workbook_rows(path: Path) -> dict[str, list[Cells]]:
    """The rows that are not empty in each visible sheet, by the sheet's name."""
    import openpyxl

    sheets: dict[str, list[Cells]] = {}
    room = MAX_CELLS
    with open_bytes(path) as file, warnings.catch_warnings(action="ignore"), _refusing(path):
        parts = zipfile.ZipFile(file).infolist()  # zipfile never unpacks more than the size that a part declares
        if sum(part.file_size for part in parts if not part.filename.startswith(_NEVER_READ)) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MB: save it as CSV")
        values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=own) for own in (True, False))
        for sheet in (sheet for sheet in values.worksheets if sheet.sheet_state == "visible"):
            sheets[sheet.title] = []
            for row, width in _sheet_rows(sheet, formulas[sheet.title]):
                if (room := room - width) < 0:
                    raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells: save it as CSV")
                if row.fault or any(row.cells):
                    sheets[sheet.title].append(row)
    return sheets


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through the errors of zipfile, zlib and the XML parser
        raise InputError(f"cannot read {path} as an Excel workbook: {error}") from None
