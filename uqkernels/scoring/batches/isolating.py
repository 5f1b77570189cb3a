"""Keeping one bad item from failing its whole batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def isolating(
    work: Callable[[Sequence[Item]], Sequence[Result]],
    items: Sequence[Item],
    failed: Callable[[Item, Exception], Result],
    errors: tuple[type[Exception], ...] = (Exception,),
) -> Iterator[Result]:
    """`work(items)`. If that raises, each item is tried alone, so that only those at fault get `failed`'s result."""
    found: Sequence[Result] | None = None
    try:
        found = work(items)
    except errors as error:
        found = [failed(items[0], error)] if len(items) == 1 else None
    # Outside the handler, whose traceback would keep the failed batch's memory.
    yield from (x for item in items for x in isolating(work, [item], failed, errors)) if found is None else found
