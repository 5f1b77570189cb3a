"""The results file: JSON Lines, one row an item in the data's order. Each row carries its own settings."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from uqkernels.errors import InputError

VERSION = 1
Row = dict[str, Any]


def pack(values: np.ndarray) -> str:
    """Base64 of little-endian float32: exact, and a third the size of decimals."""
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpack(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4")


def encode(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def scan(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row, and the offset of its end. A last line that a kill cut short is left out."""
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            offset += len(line)
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and line[:6] == b'{"id":'[: len(line)]:
                    return
                row = None
            if not isinstance(row, dict) or not ("scores" in row or "error" in row):
                raise InputError(f"{path}, line {number}, is not a result of `uqkernels run`")
            if row.get("version", VERSION) != VERSION:
                raise InputError(f"{path} has format version {row['version']}, and this release reads {VERSION}")
            yield row, offset


def read(path: Path) -> Iterator[Row]:
    return (row for row, _ in scan(path))


def differences(a: dict[str, Any], b: dict[str, Any]) -> str:
    """For an error: each setting that differs, as `a` has it and then as `b` does."""
    names = [name for name in {**a, **b} if a.get(name) != b.get(name)]
    return "; ".join(f"{name} {json.dumps(a.get(name))}, not {json.dumps(b.get(name))}" for name in names)
