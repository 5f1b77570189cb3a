"""Fills a results file in such a way that a run which is killed at any moment loses no item and repeats none.

Rows are appended in the data's order. To resume, we read the data and the results side by side, so neither has to
fit in memory. When existing rows must change, to gain a method, a corrected label or another try, all rows are
written to the hidden file `.FILE.rewriting`, which then replaces `FILE`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run import results
from uqkernels.evaluation.run.changes import Change, change
from uqkernels.files import lines
from uqkernels.files.lines import Row
from uqkernels.files.writing import naming, prepare_successor, real_path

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
    dropped_boxes: int = 0
    relabelled: int = 0  # by this run


def summarise(out: Path) -> Summary:
    summary = Summary()
    for row in results.read(out):
        summary.items += 1
        summary.labelled += row.get("correct") is not None
        summary.correct += row.get("correct") is True
        summary.dropped_boxes += row.get("dropped_boxes", 0)
        summary.ambiguous_dates += row.get("ambiguous_date", False)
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
    """The settings of each method in the results file `out`, if there is one. Refuses anyone else's file."""
    rows = results.RESUMABLE.scan(out) if out.is_file() else ()
    return {name: used for row, _ in rows for name, used in row.get("methods", {}).items()}


@dataclass
class _Found:
    """What a results file holds.

    Attributes:
        done, end: the number of its rows, and the offset at which they end.
        stale: whether a row failed or lacks a method.
        changes: by a row's index, how its item has changed since.
    """

    done: int = 0
    end: int = 0
    stale: bool = False
    changes: dict[int, Change] = field(default_factory=dict)


@dataclass
class Run:
    """One pass of scoring over a data set, into the results file `out`.

    Attributes:
        items: the data set. It is iterated more than once.
        score: takes a stream of jobs, and yields each job's rows in order.
        settings, methods: the scorer's settings and each method's. Rows already in the file must have the same.
        report: called with the number of items that are done.
        afresh: discard whatever `out` holds.
    """

    out: Path
    items: Iterable[Item]
    score: Callable[[Iterator[Job]], Iterable[list[Row]]]
    settings: dict[str, Any]
    methods: dict[str, dict[str, Any]]
    batch_size: int = 8
    report: Callable[[int], None] = lambda done: None
    afresh: bool = False

    def finish(self) -> Summary:
        """Score whatever the file lacks, and return a summary of all that it then holds."""
        with lines.locked(self.out):
            self.out.touch()
            found = _Found() if self.afresh else self._check(self.out, whole=True)
            if found.stale or found.changes:
                self._rewrite(found.changes)
                found.end = self.out.stat().st_size
            self._append(self.out, zip(self.items, itertools.repeat(None)), found.done, found.end)
            summary = summarise(self.out)
        summary.relabelled = list(found.changes.values()).count(Change.LABELS)
        return summary

    def _refuse(self, why: str) -> InputError:
        return InputError(f"cannot resume {self.out}: {why}. Use another --out to start afresh")

    def _check(self, path: Path, whole: bool) -> _Found:
        """Refuse a file that was made from other questions, images or settings."""
        found, unnamed, items = _Found(), set(), iter(self.items)
        for index, (row, end) in enumerate(results.RESUMABLE.scan(path)):
            found.done, found.end, item = index + 1, end, next(items, None)
            if item is None:
                raise self._refuse(f"it has more rows than the data's {index} items")
            if "error" in row:  # it is tried again, so the item may have been mended
                found.stale = True
                continue
            if other := results.differences(row["settings"] or {}, self.settings):
                raise self._refuse(f"it has {other}")
            changed, which = change(item, row), f"its row {found.done} (id {row['id']})"
            if changed is Change.QUESTION:
                raise self._refuse(f"{which} was made for other data" + (f" ({item.error})" if item.error else ""))
            if changed is Change.IMAGES:
                names = ", ".join(str(x) if isinstance(x, Path) else "its image" for x in item.images)
                raise self._refuse(f"{names} or the choice of pages has changed since {which} was made")
            if changed is not Change.NONE:
                found.changes[index] = changed
            for name, used in row["methods"].items():
                if self.methods.get(name, used) != used:
                    raise self._refuse(f"its {name} has " + results.differences(used, self.methods[name]))
            unnamed |= row["methods"].keys() - self.methods.keys()
            found.stale |= not self.methods.keys() <= row["methods"].keys()
        if whole and unnamed and (Change.READING in found.changes.values() or next(items, None) is not None):
            raise self._refuse(f"it is unfinished, and also has the methods {' '.join(sorted(unnamed))}")
        return found

    def _rewrite(self, changes: dict[int, Change]) -> None:
        target = real_path(self.out)
        partial = target.with_name(f".{target.name}.rewriting")  # beside the lock, under a name that no user picks
        with naming(self.out):
            prepare_successor(partial, target)
        try:
            found = self._check(partial, whole=False)
            pairs = zip(results.read(partial), results.read(self.out), strict=False)
            if found.changes or not all(self._carries_on(new, old) for new, old in pairs):
                found = _Found()
        except InputError:  # left by a run with other settings, and `out` still has all that it had
            found = _Found()
        kept = (None if changes.get(index) is Change.READING else row for index, row in enumerate(results.read(target)))
        self._append(partial, zip(self.items, kept, strict=False), found.done, found.end)
        partial.replace(target)

    def _carries_on(self, new: Row, old: Row) -> bool:
        """Whether `new`, from an interrupted rewrite, is what this run would make of the row `old`."""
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
