"""Records from JSON Lines, JSON, CSV, Parquet and Hugging Face data sets, a few at a time."""

import csv
import importlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError, UnsupportedError

# Where a record stands, and its fields: or the reason why it has none.
Record = tuple[str, Any]
_HEADER_WITHIN = 50  # lines
_ROWS_AT_ONCE = 16


def require(module: str) -> Any:
    """One of the `eval` extra's packages."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f"this needs {module}: pip install 'uqkernels[eval]'") from None


def column_name(name: Any) -> str:
    return str(name).strip().lower()


def _json_lines(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    value = InputError(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
                yield f"line {number}", value


def _json(path: Path) -> Iterator[Record]:
    """A list of records, an object of records by id, or JSON Lines under another name."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (json.JSONDecodeError, RecursionError) as error:
        if getattr(error, "msg", None) != "Extra data":
            raise InputError(f"{path} is not valid JSON: {error}") from None
        yield from _json_lines(path)
        return
    if isinstance(content, dict) and all(isinstance(value, dict) for value in content.values()):
        content = [{"id": key, **value} for key, value in content.items()]
    yield from ((f"entry {n}", x) for n, x in enumerate(content if isinstance(content, list) else [content], 1))


def _lines_or_list(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        return _json(path) if file.read(100).lstrip().startswith("[") else _json_lines(path)


def _header(lines: Iterable[str], column: str) -> tuple[int, str] | None:
    """The first line that has `column` among other cells, and its separator. A title may stand above it."""
    for (number, line), separator in itertools.product(enumerate(lines), ",;\t|"):
        cells = [column_name(x) for x in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        if column in cells and sum(map(bool, cells)) > 1:
            return number, separator
    return None


def _csv(path: Path, column: str) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        top = list(itertools.islice(file, _HEADER_WITHIN))
        if (found := _header((line[:10_000] for line in top), column)) is None:
            raise InputError(f"{path} has no header with a {column!r} column (--column question=NAME renames one)")
        above, separator = found
        reader = csv.reader(itertools.chain(top[above:], file), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            header = next(reader)
            names = [column_name(name) for name in header if name.strip()]
            if repeated := {name for name in names if names.count(name) > 1}:
                raise InputError(f"{path} has two columns named {min(repeated)!r}")
            for cells in reader:
                if cells == header or not "".join(cells).strip():
                    continue
                record: Any = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
                if "".join(cells[len(header) :]).strip():
                    record = InputError(f"it has more cells than the header: text with {separator!r} needs quotes")
                yield f"line {above + reader.line_num}", record
        except csv.Error as error:
            raise InputError(f"{path}, line {above + reader.line_num}, is not valid CSV: {error}") from None


def _numbered(batches: Iterable[Any]) -> Iterator[Record]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(path: Path) -> Iterator[Record]:
    parquet, arrow = require("pyarrow.parquet"), require("pyarrow")
    try:
        # With a buffer, a row group of embedded images is not read whole.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            features = stored.get("info", {}).get("features", {})
            yield from _with_labels(_numbered(file.iter_batches(_ROWS_AT_ONCE)), features)
    except arrow.ArrowException as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None


def _with_labels(records: Iterable[Record], features: dict[str, Any]) -> Iterator[Record]:
    """A Hugging Face class label is stored as its index, which must not pass for an answer."""
    labels = {name: dict(enumerate(x["names"])) for name, x in features.items() if isinstance(x, dict) and "names" in x}
    for where, row in records:
        yield where, row | {name: names.get(row[name]) for name, names in labels.items() if name in row}


def _hugging_face(source: str, subset: str | None, split: str | None) -> Iterator[Record]:
    datasets = require("datasets")
    try:
        if any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json")):
            data = datasets.load_from_disk(source)
        else:
            data = datasets.load_dataset(source, subset, split=split)
    except Exception as error:  # its errors have no common base
        raise InputError(f"cannot load the data set {source}: {str(error)[:300]}") from None
    if isinstance(data, dict):
        split = split or (next(iter(data)) if len(data) == 1 else "test")
        if split not in data:
            raise InputError(f"{source} has the splits {', '.join(data)}: choose one with --split")
        data = data[split]
    # As Arrow, images stay encoded.
    yield from _with_labels(_numbered(data.with_format("arrow").iter(_ROWS_AT_ONCE)), data.features.to_dict())


def records(source: str, question: str, subset: str | None = None, split: str | None = None) -> Iterator[Record]:
    """`source` is a file, a data set's folder or a name on the hub. `question` marks a CSV file's header."""
    path = Path(source)
    readers = {".jsonl": _lines_or_list, ".ndjson": _lines_or_list, ".json": _json, ".parquet": _parquet}
    readers |= dict.fromkeys((".csv", ".tsv"), lambda path: _csv(path, question))
    reader = readers.get(path.suffix.lower())
    if path.is_dir() or (reader is None and not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
        yield from _hugging_face(source, subset, split)
    elif not path.is_file():
        raise InputError(f"there is no file at {source}")
    elif reader is None:
        raise InputError(f"cannot tell the format of {source}: its name must end in {', '.join(readers)}")
    else:
        try:
            yield from reader(path)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
