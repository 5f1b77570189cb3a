"""The rows of an Excel workbook, with each cell as Excel shows it. openpyxl reads them, and xlfmt formats them."""

import contextlib
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from uqkernels.errors import InputError
from uqkernels.files.decoding import open_bytes
from uqkernels.files.delimited import Cells

MAX_UNPACKED_BYTES = 100 << 20  # of a workbook's sheets and strings. Its pictures are never unpacked
MAX_CELLS = 5_000_000  # of a workbook, with the empty ones before each row's last
_NEVER_READ = "xl/media/"
_OLD_OR_LOCKED = b"\xd0\xcf\x11\xe0"  # how an .xls file starts, and a workbook that has a password
# A Strict workbook is an ordinary one under other namespaces, which openpyxl does not know.
_STRICT = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": b"http://schemas.openxmlformats.org/spreadsheetml/2006/main",
    b"http://purl.oclc.org/ooxml/officeDocument/": b"http://schemas.openxmlformats.org/officeDocument/2006/",
}
# Excel gives these to what was typed as "May 2018" and "5 March". "May-18" would not say which is the year.
_AS_TYPED = {"mmm-yy": "mmmm yyyy", "d-mmm": "d mmmm"}
_BRACKETS = re.compile(r"^\((\d+)\)$")
_MISSPELT = {"mmss.0": "mm:ss.0"}  # in openpyxl's list of Excel's own formats


def _number(value: float, code: str) -> str:
    """The General and scientific formats shorten a long number, such as a bar code, so it is then written out."""
    import xlfmt

    with contextlib.suppress(ArithmeticError):  # more digits than a format can show
        if code.lower() not in ("", "general", "@") and not re.search("[0#]E[-+]", code, re.I):
            shown = xlfmt.format_value(value, code)
            # Red, or brackets that read as punctuation, may be all that marks a number as negative.
            if value < 0 and (unsigned := xlfmt.format_value(-value, code).strip()) == _BRACKETS.sub(
                r"\1", shown.strip()
            ):
                return f"-{unsigned}"
            if re.search(r"\w", shown) and (value or re.search(r"\d", shown) or "-" not in shown):  # not a dash for 0
                return shown
    return str(value) if isinstance(value, int) else f"{Decimal(f'{value:.15g}'):f}"


def _moment(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    """A whole date is written year first, since the order that Excel shows depends on the reader's country."""
    import xlfmt
    from openpyxl.styles.numbers import STRIP_RE

    if isinstance(value, datetime.timedelta):
        days = value / datetime.timedelta(days=1)
        return "-" * (days < 0) + xlfmt.format_value(abs(days), code)
    parts = STRIP_RE.sub("", code).lower().replace("\\", "").partition(";")[0]
    is_whole = re.search(r"(?<!d)dd?(?!d)", parts) and re.search("[ye]", parts) and "m" in parts  # e is an era's year
    if isinstance(value, datetime.datetime) and (is_whole or parts == "general"):
        hours = re.search("h+", parts)
        clock = hours and f"{hours[0]}:mm{':ss' * ('s' in parts)}{' AM/PM' * ('am/pm' in parts)}"
        return f"{value.date()} {xlfmt.format_value(value.time(), clock) if clock else ''}"
    return xlfmt.format_value(value, (_AS_TYPED | _MISSPELT).get(parts, code))


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value).replace("_x000D_", "\r")  # openpyxl leaves that escape in
    code = cell.number_format or ""
    return " ".join((_number(value, code) if isinstance(value, int | float) else _moment(value, code)).split())


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """From the first row of merged cells to the column and the last row of each. openpyxl's streams leave them out."""
    from openpyxl.utils import range_boundaries

    found: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.get("ref"))
                found.setdefault(first, []).append((column - 1, last))
            element.clear()
    return found


def _sheet_rows(values: Any, formulas: Any) -> Iterator[tuple[Cells, int]]:
    """Each row with its width. A merged cell counts in each of its rows that has something of its own."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # the size that a file declares is often wrong
    merges = _merged_down(values)
    above: dict[int, tuple[str, int]] = {}  # by column: a merged cell's text, and its last row
    for number, (row, written) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        pairs = zip(row, written, strict=True)
        uncomputed = any(cell.value is None and cell.data_type == "n" and own.data_type == "f" for cell, own in pairs)
        fault = "it has a formula that was never computed: open the workbook and save it" if uncomputed else None
        cells = list(map(_shown, row))
        if any(cells):
            above = {column: own for column, own in above.items() if number <= own[1]}
            cells += [""] * (max(above, default=0) + 1 - len(cells))
            cells = [above[column][0] if column in above else text for column, text in enumerate(cells)]
            above |= {column: (cells[column], last) for column, last in merges.get(number, ()) if column < len(cells)}
        yield Cells(number, cells, fault), max(len(cells), 1)


def _readable(file: io.BufferedReader, path: Path) -> IO[bytes]:
    """The workbook in the form that openpyxl reads, once it is known to be within the limit."""
    if file.peek(4).startswith(_OLD_OR_LOCKED):
        raise InputError(f"{path} has a password, or is in Excel's old .xls format: save it as a plain .xlsx")
    archive = zipfile.ZipFile(file)  # it never unpacks more than the size that a part declares
    parts = [part for part in archive.infolist() if not part.filename.startswith(_NEVER_READ)]
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MB: save it as CSV")
    if not any(name in archive.read("_rels/.rels") for name in _STRICT):
        return file
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as ordinary:
        for part in parts:
            content = archive.read(part)
            for strict, usual in _STRICT.items():
                content = content.replace(strict, usual)
            ordinary.writestr(part.filename, content)
    return copy


def workbook_rows(path: Path) -> dict[str, list[Cells]]:
    """The rows that are not empty in each visible sheet, by the sheet's name."""
    import openpyxl

    sheets: dict[str, list[Cells]] = {}
    room = MAX_CELLS
    with open_bytes(path) as file, warnings.catch_warnings(action="ignore"), _refusing(path):
        book = _readable(file, path)
        values, formulas = (openpyxl.load_workbook(book, read_only=True, data_only=own) for own in (True, False))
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
