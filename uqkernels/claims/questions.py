"""The other questions that test a claim: the yes-or-no check of an object, and a short answer asked for again."""

import re
from typing import NamedTuple

_BRIEFLY = "{} Give a very brief answer."
_MOST_ORDERS = 3
_LONGEST_COUNT = 3  # digits; a longer number was probably read, not counted
_CHOICE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)$", re.MULTILINE)
_LETTER = re.compile(r"(?:(?:the )?answer(?: is)?:? *)?\(?([A-Z])(?:[.):]|$)", re.IGNORECASE)


class QuestionAndAnswer(NamedTuple):
    """A question, and the answer that is expected. True and False are a yes and a no, however they are spelled."""

    question: str
    answer: str | bool


def check(name: str) -> str:
    """The question whose odds of "yes" over "no" test whether the object `name` is there."""
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image? Answer yes or no."


def _reordered(question: str, answer: str) -> list[QuestionAndAnswer]:
    """A question with choices, with those moved on by one place at a time, and the chosen one's new letter."""
    choices, letter = list(_CHOICE.finditer(question)), _LETTER.match(answer)
    letters = [choice[1] for choice in choices]
    if letter is None or len(choices) < 2 or letters.count(letter[1].upper()) != 1:
        return []
    chosen, reordered = letters.index(letter[1].upper()), []
    for shift in range(1, min(len(choices), _MOST_ORDERS + 1)):
        moved = question
        for index, choice in reversed(list(enumerate(choices))):
            moved = moved[: choice.start(2)] + choices[(index + shift) % len(choices)][2] + moved[choice.end(2) :]
        reordered.append(QuestionAndAnswer(moved, answer[: letter.start(1)] + letters[(chosen - shift) % len(choices)]))
    return reordered


def reworded(question: str, answer: str) -> list[QuestionAndAnswer]:
    """`question` put in other ways, each with the answer that a model which means it would give again."""
    stem = question[: question.rfind("?") + 1] or question  # without the instructions that follow it
    if answer.casefold() in ("yes", "no"):
        return [QuestionAndAnswer(_BRIEFLY.format(stem) if stem == question else stem, answer.casefold() == "yes")]
    if reordered := _reordered(question, answer):
        return reordered
    if answer.isdecimal() and len(answer) <= _LONGEST_COUNT:
        second = QuestionAndAnswer(f"{stem} Is the answer {answer}? Answer yes or no.", True)
    else:  # offering the answer back does not help with a name or with read text
        second = QuestionAndAnswer(f"Look carefully. {question}", answer)
    return [QuestionAndAnswer(_BRIEFLY.format(stem), answer), second]
