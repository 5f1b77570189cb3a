"""Keeping one bad item from failing its whole batch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def isolating(
    work: Callable[[Sequence[Item]], Sequence[Result]],
    items: Sequence[Item],
    failed: Callable[[Item, Exception], Result],
    errors: tuple[type[Exception], ...] = (Exception,),
) -> list[Result]:
    """`work(items)`. If that raises, each item is tried alone, so that only those at fault get `failed`'s result."""
    try:
        return list(work(items))
    except errors as error:
        if len(items) == 1:
            return [failed(items[0], error)]
    # Outside the handler, whose traceback would keep the failed batch's memory.
    return [result for item in items for result in isolating(work, [item], failed, errors)]
