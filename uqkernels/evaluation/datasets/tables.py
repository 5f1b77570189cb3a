"""The records of a data set: from Parquet and Hugging Face data sets here, and from text files by `files.records`."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation._extra import require
from uqkernels.files import require_file
from uqkernels.files.records import JSON_SUFFIXES, TABLE_SUFFIXES, Record, read_records

_SUFFIXES = (*JSON_SUFFIXES, ".parquet", *TABLE_SUFFIXES)
_ROWS_AT_ONCE = 16


def _numbered(batches: Iterable[Any]) -> Iterator[Record]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    return (Record(f"row {number}", row) for number, row in enumerate(rows, 1))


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
    """Replace each Hugging Face class label, which is stored as an index, with its name."""
    labels = {name: dict(enumerate(x["names"])) for name, x in features.items() if isinstance(x, dict) and "names" in x}
    for where, row in records:
        yield Record(where, row | {name: names.get(row[name]) for name, names in labels.items() if name in row})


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


def records(
    source: str, headers: Sequence[str], subset: str | None = None, split: str | None = None
) -> Iterator[Record]:
    """Yield the records of a file, a data set's folder or a name on the hub.

    A table's header row has one of the columns `headers`. `subset` is a hub data set's, or a workbook's sheet.
    """
    path = Path(source)
    known = path.suffix.lower() in _SUFFIXES
    if path.is_dir() or (not known and not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
        return _hugging_face(source, subset, split)
    require_file(source)
    if not known:
        raise InputError(f"cannot tell the format of {source}: its name must end in {', '.join(_SUFFIXES)}")
    if path.suffix.lower() == ".parquet":
        return _parquet(path)
    return read_records(path, headers, " (--column question=NAME renames one)", subset)
