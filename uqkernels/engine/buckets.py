"""The fixed sizes to which a step or a side pass is padded, so that a few CUDA graphs serve all of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from uqkernels.engine.segments import Segment

_ROWS = (32, 64, 96, 128, 192, 256, 384, 512)  # A longer pass keeps a GPU busy for longer than its launches take.
_FEWEST_COLUMNS = 1024  # The kernels read only the columns that are filled, so spare ones cost little.


def sequences(count: int) -> int:
    """The rows of a step."""
    return 1 << (count - 1).bit_length()


def columns(count: int) -> int:
    """The width of a block table."""
    width = _FEWEST_COLUMNS
    while width < count:
        width *= 4
    return width


class Bucket(NamedTuple):
    """The sizes of a side pass. The numbers of segments and of lines of mass follow from that of rows."""

    rows: int
    segments: int
    lines: int
    columns: int

    def fill(self, segments: Sequence[Segment]) -> list[Segment]:
        """`segments`, followed by others that see no cached key and ask for nothing."""
        tokens = [0] * (self.rows - sum(map(len, segments)))
        lines = [range(0)] * (self.lines - sum(len(own.mass_rows) for own in segments))
        empty = [Segment(sequence=0, prefix=0, start=0)] * (self.segments - len(segments) - 1)
        return [*segments, Segment(sequence=0, prefix=0, start=0, tokens=tokens, mass_rows=lines), *empty]


def all_for(width: int, with_mass: bool) -> Iterator[Bucket]:
    """From the smallest up. A pass with mass checks claims, and so has many short segments."""
    for rows in _ROWS:
        yield Bucket(rows, rows // 4 if with_mass else 1 + rows // 16, rows // 8 if with_mass else 0, width)


def for_pass(segments: Sequence[Segment], with_mass: bool) -> Bucket | None:
    rows, lines = sum(map(len, segments)), sum(len(own.mass_rows) for own in segments) * with_mass
    ladder = all_for(columns(max(own.prefix for own in segments)), with_mass)
    return next(
        (own for own in ladder if rows <= own.rows and len(segments) < own.segments and lines <= own.lines), None
    )
