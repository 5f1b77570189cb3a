"""The file of `check --out`: one JSON line for each text, in the table's order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError, UQKernelsError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run.results import differences
from uqkernels.files import lines
from uqkernels.files.hashing import digest
from uqkernels.files.lines import Row
from uqkernels.files.writing import write_file
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.isolating import isolating

FORMAT = lines.LineFormat("check", "id", lambda row: row.keys() >= {"id", "checked", "settings"}, 1)
_TEXTS_AT_ONCE = 16

Checker = Callable[[Sequence[Item]], list[Answer]]  # for items that have the same images


def _key(item: Item) -> str:
    """A hash of the text and of the images' content. A row is reused wherever its text moves in the table."""
    return digest(item.answer, item.files_hash())[:16]


def _verdict(answer: Answer) -> Row:
    claims = answer.claims or []
    found = {"text": answer.text, "doubt": answer.doubt, "doubtful": any(claim.doubtful for claim in claims)}
    return found | answer.beside_claims() | {"claims": [claim.to_json() for claim in claims]}


def _verdicts(check: Checker, items: Sequence[Item]) -> list[Row]:
    def failed(item: Item, error: Exception) -> Row:
        return {"text": item.answer, "error": str(error)}

    return list(isolating(lambda some: list(map(_verdict, check(some))), items, failed, (UQKernelsError, OSError)))


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    for _, alike in groupby(items, key=lambda item: item.images):
        while batch := list(islice(alike, _TEXTS_AT_ONCE)):
            yield batch


def stored(path: Path, settings: dict[str, Any]) -> tuple[list[Row], int]:
    """The rows of an earlier run, and where they end. Raises InputError if they were made under other settings."""
    found = list(FORMAT.scan(path)) if path.is_file() else []
    for row, _ in found:
        if other := differences(row["settings"], settings):
            raise InputError(f"{path} was made with {other}: name another file, or pass --overwrite")
    return [row for row, _ in found], found[-1][1] if found else 0


def fill(
    path: Path,
    items: Iterable[Item],
    settings: dict[str, Any],
    check: Checker,
    afresh: bool,
    step: Callable[[int], Any],
) -> list[Row]:
    """Makes `path` hold a row for each of `items`, and returns them. Only new, changed and failed texts are checked.

    New rows are added as they come, so an interrupted run loses nothing. At the end, the file is put in order.
    """
    with lines.locked(path):
        earlier, end = ([], 0) if afresh else stored(path, settings)
        known, rows = {row["checked"]: row for row in earlier if "error" not in row}, list[Row]()
        with lines.appending(path, end) as write:
            for batch in _batches(items):
                keys = [None if item.error else _key(item) for item in batch]
                new = {key: item for key, item in zip(keys, batch, strict=True) if key and key not in known}
                fresh = dict(zip(new, _verdicts(check, list(new.values())), strict=True)) if new else {}
                for key, item in zip(keys, batch, strict=True):
                    names = [str(x) if isinstance(x, Path) else None for x in item.images]
                    head = {"id": item.id, "image": names[0] if len(names) == 1 else names}
                    verdict = (fresh.get(key) or known[key]) if key else {"error": item.error}
                    rows.append(head | verdict | head | {"checked": key, "settings": settings, "version": 1})
                    if key in fresh:
                        write(rows[-1:])
                step(len(batch))
        write_file(path, lines.encode(rows))
    return rows
