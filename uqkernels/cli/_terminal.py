"""Printing text that came from a file, a path or a model, without letting it act on the terminal."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from uqkernels.errors import InputWarning

# Control characters but the tab and the newline, those that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, lines: bool = False) -> str:
    """`text` with each unsafe character as its escape, such as \\x1b. Unless `lines` is set, it becomes one line."""
    text = str(text) if lines else re.sub(r"[ \t\r]*\n\s*|\t", " ", str(text).strip("\n"))
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    """A console with markup off, so that a model's or a user's text is printed as it is. Style with `rich.text`."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None, gap: bool = False) -> None:
    """Print one paragraph, and with `gap` an empty line after it."""
    console().print(printable(text), style=style, end="\n\n" if gap else "\n", soft_wrap=not sys.stdout.isatty())


def complain(text: object) -> None:
    """Print one line on standard error."""
    print("uqkernels:", printable(text), file=sys.stderr)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each `InputWarning` once, as one line. A data set is read several times, and would repeat it."""
    said, usual = set(), warnings.showwarning

    def show(message: Any, category: type[Warning], *others: Any, **options: Any) -> None:
        if category is not InputWarning:
            usual(message, category, *others, **options)
        elif str(message) not in said:
            said.add(str(message))
            complain(f"warning: {message}")

    warnings.simplefilter("always", InputWarning)
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual
