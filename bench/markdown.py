"""The tables that the scripts here write into the docs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A short row is padded with empty cells."""
    padded = ([*map(str, row), *[""] * (len(headings) - len(row))] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *padded))


def fill(page: Path, tables: Mapping[str, str]) -> str:
    """`page`, with each table between its marks `<!-- name -->` and `<!-- end -->`."""
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]}\n<!-- end -->", page.read_text())
