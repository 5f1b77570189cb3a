"""The tables that the scripts here write into the docs."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A short row is padded with empty cells."""
    padded = ([*map(str, row), *[""] * (len(headings) - len(row))] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *padded))
