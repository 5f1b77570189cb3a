"""The photos of docs/claims-results.md, their split, and the files in which a measurement keeps its rows."""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from uqkernels.files import lines

Row = dict[str, Any]
SMALL, LARGER = "SmolVLM-256M-Instruct", "SmolVLM-500M-Instruct"
# Fixed before any result was seen. Signals, weights and cut-offs were chosen on the development photos alone.
SEED, DEVELOPMENT = 0, 200
PROMPT = "Describe this image in detail."
FIELDS = ("company", "date", "address", "total")
ROWS = lines.LineFormat("bench", "id", lambda row: "image" in row, 1)


def read(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text().splitlines()))


def split(data: Path) -> tuple[list[str], list[str]]:
    """The names of the development photos, and of the test photos."""
    names = sorted(path.name for path in (data / "images").iterdir())
    random.Random(SEED).shuffle(names)
    return names[:DEVELOPMENT], names[DEVELOPMENT:]


def stored(work: Path, name: str) -> list[Row]:
    return list(ROWS.read(path)) if (path := work / f"{name}.jsonl").exists() else []


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    return parser


def fill(out: Path, names: Sequence[str], compute: Callable[[Sequence[str]], list[Row]], batch: int = 1) -> None:
    """Adds to `out` the rows of those `names` that it lacks."""
    with lines.locked(out):
        done = {row["id"]: end for row, end in ROWS.scan(out)} if out.exists() else {}
        missing = [name for name in names if name not in done]
        with lines.appending(out, max(done.values(), default=0)) as write:
            for first in range(0, len(missing), batch):
                write(compute(missing[first : first + batch]))
                left = max(len(missing) - first - batch, 0)
                print(f"{time.strftime('%T')} {out.name}: {left} to go, {time.process_time():.0f} core-s", flush=True)
