"""Strings that have fallen into a loop, which the constraint closes so that the later fields are not lost.

A loop is known by its text alone. So the constraint, and everything that reports on an answer, agree on it. The limits
are well above what documents repeat, such as a receipt's equal lines or a number's zeros.
"""

import re
from dataclasses import replace

from uqkernels.scoring.answer import Answer

MIN_REPEATS, MIN_CHARACTERS, _LONGEST_PIECE = 16, 128, 128
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)("?)', re.DOTALL)


def ends_in_loop(value: str) -> bool:
    """Whether a string, as JSON spells it, ends in one piece of text over and over."""
    for period in range(1, _LONGEST_PIECE + 1):
        if (length := max(MIN_REPEATS * period, MIN_CHARACTERS)) > len(value):
            break
        if value.endswith(value[-length:-period]):
            return True
    return False


def is_inside_loop(text: str) -> bool:
    """Whether the unfinished JSON `text` stops inside a string that ends in a loop, and not inside an escape."""
    if not ends_in_loop(text):
        return False
    last = [None, *_STRING.finditer(text)][-1]
    return last is not None and last.end(1) == len(text) and ends_in_loop(last[1])


def has_closed_loop(text: str) -> bool:
    return any(closing and ends_in_loop(value) for value, closing in _STRING.findall(text))


def looped_fields(answer: Answer) -> list[str]:
    """The paths of the values that end in a loop."""
    return [path for path, claim in answer.fields.items() if ends_in_loop(claim.text)]


def doubting_loops(answer: Answer) -> Answer:
    """An answer with such a value was cut short, unless it was given. The value has a doubt of 1."""
    if answer.truncated is None or not (looped := looped_fields(answer)):
        return answer
    claims = [replace(x, doubt=1.0, doubtful=True) if x.name in looped else x for x in answer.claims or ()]
    return replace(answer, claims=claims, doubt=1.0, truncated=True)
