"""Fills a results file in such a way that a run which is killed at any moment loses no item and repeats none.

Rows are appended in the data's order. To resume, we read the data and the results side by side, so neither has to
fit in memory. When existing rows must change, to gain a method or to retry a failed item, all rows are written to
`FILE.partial`, which then replaces `FILE`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run import results
from uqkernels.evaluation.run.results import Row
from uqkernels.files import lines

# One batch for a `Scorer`: the items, and for each one the row from an earlier run, or None.
Job = tuple[Sequence[Item], Sequence[Row | None]]


@dataclass
class Summary:
    items: int = 0
    failed: int = 0
    labelled: int = 0
    correct: int = 0
    first_failure: str | None = None
    fields: int = 0  # those with a label
    correct_fields: int = 0
    missing_fields: int = 0
    ambiguous_dates: int = 0


def summarise(out: Path) -> Summary:
    summary = Summary()
    for row in results.read(out):
        summary.items += 1
        summary.labelled += row.get("correct") is not None
        summary.correct += row.get("correct") is True
        for entry in row.get("fields", {}).values():
            summary.fields += entry["correct"] is not None
            summary.correct_fields += entry["correct"] is True
            summary.missing_fields += entry["text"] is None
            summary.ambiguous_dates += results.is_ambiguous(entry)
        if reason := row.get("error") or row.get("method_error"):
            summary.failed += 1
            summary.first_failure = summary.first_failure or f"item {row['id']}: {reason}"
    return summary


def stored_methods(out: Path) -> dict[str, dict[str, Any]]:
    """The settings of each method in the results file `out`, if there is one."""
    rows = results.read(out) if out.is_file() else ()
    return {name: used for row in rows for name, used in row.get("methods", {}).items()}


@dataclass
class Run:
    """One pass of scoring over a data set, into the results file `out`.

    Attributes:
        items: the data set. It is iterated more than once.
        score: takes a stream of jobs, and yields each job's rows in order.
        settings, methods: the scorer's settings and each method's. Rows already in the file must have the same.
        report: called with the number of items that are done.
    """

    out: Path
    items: Iterable[Item]
    score: Callable[[Iterator[Job]], Iterable[list[Row]]]
    settings: dict[str, Any]
    methods: dict[str, dict[str, Any]]
    batch_size: int = 8
    report: Callable[[int], None] = lambda done: None

    def finish(self) -> Summary:
        """Score whatever the file lacks, and return a summary of all that it then holds."""
        with lines.locked(self.out):
            self.out.touch()
            done, end, stale = self._check(self.out, whole=True)
            if stale:
                self._rewrite()
                end = self.out.stat().st_size
            self._append(self.out, zip(self.items, itertools.repeat(None)), done, end)
            return summarise(self.out)

    def _refuse(self, why: str) -> InputError:
        return InputError(f"cannot resume {self.out}: {why}. Use another --out to start afresh")

    def _check(self, path: Path, whole: bool) -> tuple[int, int, bool]:
        """Refuse a file that was made from other data or settings.

        Returns the number of rows, the offset of their end, and whether any row failed or lacks a method.
        """
        done = end = 0
        stale, unnamed, items = False, set(), iter(self.items)
        for row, end in results.FORMAT.scan(path):  # noqa: B007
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
        self._append(partial, zip(self.items, results.read(self.out), strict=False), done, end)
        partial.replace(self.out)

    def _carries_on(self, new: Row, old: Row) -> bool:
        """Whether `new`, from a leftover `.partial` file, is what this run would make of the row `old`."""
        if "error" in new:
            return "error" in old
        wanted = set(old.get("methods", ())) | (set() if "method_error" in new else set(self.methods))
        return new["methods"].keys() == wanted

    def _append(self, path: Path, work: Iterable[tuple[Item, Row | None]], done: int, end: int) -> None:
        """Score `work` from index `done` on, and add its rows after the first `end` bytes of `path`."""

        def jobs() -> Iterator[Job]:
            # Batches start at multiples of their size, so that a resumed run has the same ones.
            rest = itertools.islice(enumerate(work), start, None)
            for _, batch in itertools.groupby(rest, lambda entry: entry[0] // self.batch_size):
                items, earlier = zip(*(pair for _, pair in batch), strict=True)
                yield items, earlier

        start = done
        self.report(done)
        with lines.appending(path, end) as write:
            for rows in self.score(jobs()):
                write(rows)
                self.report(done := done + len(rows))
