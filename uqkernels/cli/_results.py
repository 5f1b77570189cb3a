"""What `run`, `eval` and `fit` share: some options, and how their tables are printed."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from uqkernels.cli import _outputs, _terminal
from uqkernels.cli._terminal import printable, say
from uqkernels.errors import InputError
from uqkernels.files import require_file
from uqkernels.scoring.calibration import UNITS


def share(text: str) -> float:
    """An argparse type: a fraction such as 0.1 or 10%."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and below 1, such as 0.1 or 10%")
    return value


def add_unit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unit",
        choices=UNITS,
        default="answer",
        help="whole answers (the default), the claims of `run --claims`, or the values of a `fields` column",
    )


def check_inputs(paths: Sequence[Path]) -> None:
    for path in paths:
        require_file(path)


def check_output(args: argparse.Namespace, path: Path, what: str, mark: bytes) -> None:
    """Refuse to write over results, or over a file that lacks the `mark` of its kind."""
    _outputs.check(args, path, what, _outputs.starts_with_mark(mark), args.results)
    if path.suffix == ".jsonl" and not args.overwrite:
        raise InputError(f"{path} is a name for results, which this would overwrite")


def say_left_out(counts: Mapping[str, int]) -> None:
    if counts:
        say("Left out: " + ", ".join(f"{count} {reason}" for reason, count in counts.items()) + ".")


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table, never cutting a figure to fit. A row with fewer cells ends in a note, printed underneath."""
    table, console = Table(box=None, pad_edge=False, header_style="underline"), _terminal.console()
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        if len(row) == len(headings):
            table.add_row(*map(printable, row))
    console.width = console.width if sys.stdout.isatty() and console.width >= 80 else 200
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)
    for row in rows:
        if len(row) < len(headings):
            say(f"{row[0]}: {row[-1]}.")
    console.print()


def show_cut_offs(unit: str, score: str, rows: list[dict[str, Any]]) -> None:
    from uqkernels.evaluation.analysis import cut_offs

    say(f"Keep the {unit}s whose {score} is at most the cut-off, and send the others to a person", "bold")
    show_table(cut_offs.HEADINGS, cut_offs.table(rows))
