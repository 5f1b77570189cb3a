"""Splits delimited text into rows of cells, with the `csv` module."""

import csv
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from uqkernels.errors import InputError, InputWarning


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
        if all(line.count(separator) == most for line in lines if line.strip()):  # both readings are whole tables
            raise InputError(f"{message} Mend it, or if it is not, save the table as an Excel workbook")
        warnings.warn(message, InputWarning, stacklevel=2)
    return _split(lines, separator, first)
