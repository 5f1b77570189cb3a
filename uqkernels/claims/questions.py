"""The other questions that test a claim: the yes-or-no check of an object, and a short answer asked for again."""

import re
from typing import NamedTuple

_REWORDINGS = (
    "{} Answer the question using a single word or phrase.",
    "Look carefully. {} Give a very brief answer.",
)
_CHOICE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)$", re.MULTILINE)
_LETTER = re.compile(r"(?:(?:the )?answer(?: is)?:? *)?\(?([A-Z])(?:[.):]|$)", re.IGNORECASE)


class Exchange(NamedTuple):
    question: str
    answer: str


def check(name: str) -> str:
    """The question whose odds of "yes" over "no" test whether the object `name` is there."""
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image? Answer yes or no."


def reworded(question: str, answer: str) -> list[Exchange]:
    """`question` in other words, each with the answer that a model which means it would give again.

    The question's own instructions and choices are left out, so a choice's letter is replaced by its text.
    """
    choices = list(_CHOICE.finditer(question))
    asked = question[: choices[0].start()] if len(choices) > 1 else question
    stem = asked[: asked.rfind("?") + 1].strip() or asked.strip()
    letter = _LETTER.match(answer)
    chosen = letter and next((found[2].strip() for found in choices if found[1] == letter[1].upper()), None)
    said = chosen[0].upper() + chosen[1:] if chosen and len(choices) > 1 else answer
    return [Exchange(wording.format(stem), said) for wording in _REWORDINGS]
