"""Decides whether an answer is right by comparing its text with the accepted answers."""

import re

from uqkernels.evaluation._extra import require
from uqkernels.evaluation.datasets import quantities
from uqkernels.evaluation.datasets.items import Item
from uqkernels.text import wording
from uqkernels.text.alignment import final_text

MATCHES = ("exact", "anls", "contains", "pope")
_UNITS = ("am", "pm", "mg", "g", "kg", "lb", "oz", "ml", "l", "mm", "cm", "m", "km", "ft", "c", "f")
_FIGURE_WORDS = (
    "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety", "hundred", "thousand", "million", "billion",
    "trillion", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday",
)  # fmt: skip


def anls(answer: str, truth: str) -> float:
    """DocVQA's similarity: 1 - edit distance / length of the longer text. Case and spacing are ignored."""
    require("rapidfuzz")
    from rapidfuzz.distance import Levenshtein

    a, b = (" ".join(text.casefold().split()) for text in (answer, truth))
    return Levenshtein.normalized_similarity(a, b)


def _figures(text: str) -> list[wording.Token]:
    """The numbers with their units, the dates and the symbols in `text`. One wrong character in these is no typo."""
    found: list[wording.Token] = []
    for token in wording.tokens(text):
        if token.text in _UNITS and found:
            found[-1] = found[-1]._replace(unit=found[-1].unit + token.text)
        elif token.text in quantities.MONTHS or token.text in _FIGURE_WORDS or not re.match(r"[^\W\d]", token.text):
            found.append(token._replace(text=str(quantities.MONTHS.get(token.text, token.text))))
    return found


def _same_date(answer: str, truth: str, date_order: str | None) -> bool | None:
    """A spreadsheet respells every date that it saves, so even an exact match goes by the day."""
    return any(map(quantities.is_date, (truth, answer))) and quantities.same_quantity(answer, truth, date_order)


def _close(answer: str, truth: str, date_order: str | None) -> bool | None:
    if quantities.is_quantity(truth):
        return quantities.same_quantity(answer, truth, date_order)
    answer, truth = map(quantities.with_minus, (answer, truth))
    return anls(answer, truth) > 0.5 and wording.agree(_figures(answer), _figures(truth))


def pope_answer(answer: str) -> str:
    """POPE's rule: "no" if the first sentence has the word "no" or "not", and otherwise "yes"."""
    return "no" if re.search(r"(?<![\w-])(no|not)(?!\w|-\w)", answer.partition(".")[0], re.I) else "yes"


def _same(answer: str, truth: str) -> bool:
    """To the rules for words, the brackets of (7.00) are punctuation."""
    if quantities.is_debit(truth) or (quantities.is_debit(answer) and not re.fullmatch(r"\([\d,]+\)", answer)):
        return bool(quantities.same_quantity(answer, truth))
    return wording.same(quantities.with_minus(answer), quantities.with_minus(truth))


def _contains(answer: str, truth: str) -> bool:
    if quantities.is_debit(truth):
        return truth in answer or any(_same(word.strip(",;"), truth) for word in answer.split())
    if (signed := quantities.with_minus(truth)) != truth:
        return truth in answer or wording.contains(answer, signed)
    return wording.contains(answer, truth)


def _any(verdicts: list[bool | None]) -> bool | None:
    return True if True in verdicts else None if None in verdicts else False


def matches(answer: str, truth: str, match: str, date_order: str | None = None) -> bool | None:
    """Whether `answer` is `truth` by the rule `match`. None if that depends on the order of a date's day and month."""
    if match == "pope":
        return bool(answer.strip()) and wording.same(pope_answer(answer), truth)
    if "<AND>" in truth:  # MM-Vet: every part, in any order, each in any of its spellings
        return all(any(wording.contains(answer, one) for one in part.split("<OR>")) for part in truth.split("<AND>"))
    return _any(
        [
            _same(answer, one)
            or (match == "contains" and _contains(answer, one))
            or (_close(answer, one, date_order) if match == "anls" else _same_date(answer, one, date_order))
            for one in truth.split("<OR>")
        ]
    )


def is_correct(item: Item, answer: str, match: str | None = None, date_order: str | None = None) -> bool | None:
    """The label of what `answer` says after any reasoning, or None if the item has no label and no true answer.

    `match` overrides the item's own rule.
    """
    if item.correct is not None or not item.answers:
        return item.correct
    answer = final_text(answer)
    if item.choices:
        index = wording.chosen(answer, item.choices)
        return index is not None and item.choices[index] in item.answers
    return _any([matches(answer, truth, match or item.match, date_order) for truth in item.answers])
