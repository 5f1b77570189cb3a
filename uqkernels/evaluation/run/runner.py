"""Filling a results file, so that a kill at any moment loses no item and repeats none.

Rows are appended in the data's order, so resuming is a walk along both files and holds neither in memory. Rows
that must change (a new method, a failed item) are written to a second file, which then replaces the first.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run import results
from uqkernels.evaluation.run.results import Row

# Items, and each one's earlier row or None: a `Scorer`'s arguments.
Job = tuple[Sequence[Item], Sequence[Row | None]]


@dataclass
class Summary:
    items: int = 0
    failed: int = 0
    labelled: int = 0
    correct: int = 0
    first_failure: str | None = None


def summarise(out: Path) -> Summary:
    summary = Summary()
    for row in results.read(out):
        summary.items += 1
        summary.labelled += row.get("correct") is not None
        summary.correct += row.get("correct") is True
        if reason := row.get("error") or row.get("method_error"):
            summary.failed += 1
            summary.first_failure = summary.first_failure or f"item {row['id']}: {reason}"
    return summary


@dataclass
class Run:
    """`score` maps a stream of jobs to their rows, in order. `settings` and `methods` are its `Scorer`'s.

    `items` is walked more than once. `report` is called with the number of items that are done.
    """

    out: Path
    items: Iterable[Item]
    score: Callable[[Iterator[Job]], Iterable[list[Row]]]
    settings: dict[str, Any]
    methods: dict[str, dict[str, Any]]
    batch_size: int = 8
    report: Callable[[int], None] = lambda done: None

    def finish(self) -> Summary:
        with self._locked():
            self.out.touch()
            done, end, stale = self._check(self.out, whole=True)
            _cut(self.out, end)
            if stale:
                self._rewrite()
            self._append(self.out, zip(self.items, itertools.repeat(None)), done)
            return summarise(self.out)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.out.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.out.with_name(f".{self.out.name}.lock"), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another run is writing {self.out}") from None
        try:
            yield
        finally:
            lock.release()

    def _refuse(self, why: str) -> InputError:
        return InputError(f"cannot resume {self.out}: {why}. Use another --out to start afresh")

    def _check(self, path: Path, whole: bool) -> tuple[int, int, bool]:
        """The number of rows, the offset of their end, and whether any failed or lacks a method."""
        done = end = 0
        stale, unnamed, items = False, set(), iter(self.items)
        for row, end in results.scan(path):  # noqa: B007
            item = next(items, None)
            done += 1
            if item is None:
                raise self._refuse(f"it has more rows than the data's {done - 1} items")
            if "error" in row:  # it is tried again, so the item may have been mended
                stale = True
                continue
            if row.get("settings") != self.settings:
                raise self._refuse("it has " + results.differences(row.get("settings") or {}, self.settings))
            if row["item"] != item.fingerprint():
                raise self._refuse(f"its row {done} (id {row['id']}) was made for other data")
            for name, used in row["methods"].items():
                if self.methods.get(name, used) != used:
                    raise self._refuse(f"its {name} has " + results.differences(used, self.methods[name]))
            unnamed |= row["methods"].keys() - self.methods.keys()
            stale |= not self.methods.keys() <= row["methods"].keys()
        if whole and unnamed and next(items, None) is not None:
            raise self._refuse(f"it is unfinished, and also has the methods {' '.join(sorted(unnamed))}")
        return done, end, stale

    def _rewrite(self) -> None:
        partial = self.out.with_name(self.out.name + ".partial")
        partial.touch()
        try:
            done, end, _ = self._check(partial, whole=False)
            pairs = zip(results.read(partial), results.read(self.out), strict=False)
            if not all(self._carries_on(new, old) for new, old in pairs):
                done = end = 0
        except InputError:  # left by a run with other settings, and `out` still has all that it had
            done = end = 0
        _cut(partial, end)
        self._append(partial, zip(self.items, results.read(self.out), strict=False), done)
        partial.replace(self.out)

    def _carries_on(self, new: Row, old: Row) -> bool:
        if "error" in new:
            return "error" in old
        wanted = set(old.get("methods", ())) | (set() if "method_error" in new else set(self.methods))
        return new["methods"].keys() == wanted

    def _append(self, path: Path, work: Iterable[tuple[Item, Row | None]], done: int) -> None:
        def jobs() -> Iterator[Job]:
            # Batches start at multiples of their size, so that a resumed run has the same ones.
            rest = itertools.islice(enumerate(work), start, None)
            for _, batch in itertools.groupby(rest, lambda entry: entry[0] // self.batch_size):
                items, earlier = zip(*(pair for _, pair in batch), strict=True)
                yield items, earlier

        start = done
        self.report(done)
        with path.open("ab") as file:
            for rows in self.score(jobs()):
                file.write(b"".join(map(results.encode, rows)))
                file.flush()
                os.fsync(file.fileno())
                self.report(done := done + len(rows))


def _cut(path: Path, end: int) -> None:
    """Drop a torn last line, and end a whole one that lacks only its newline."""
    with path.open("r+b") as file:
        file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
