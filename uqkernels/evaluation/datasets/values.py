"""Decides whether a value that was read from a document is the true one. Numbers and dates match by value.

>>> same_value("RM 1,234.50", "1234.5"), same_value("29 Mar 2018", "2018-03-29")
(True, True)
>>> same_value("2019-01-09", "09/01/2019"), same_value("2019-01-09", "09/01/2019", date_order="dmy")
(None, True)
"""

import re
import unicodedata

from uqkernels.evaluation.datasets.labels import matches
from uqkernels.evaluation.datasets.quantities import is_quantity, same_quantity, with_minus
from uqkernels.text.wording import MINUS, fold

# What the mark between digits means, where a number has just one. Those of a date or a phone number mean nothing.
_MARKS = {".": "point", ",": "point", "/": "over"}


def _letters_and_digits(text: str) -> str:
    """Without spaces and punctuation, but for what changes a number: 3/2 is neither 32 nor 3.2, and 7- is not 7."""
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", fold(with_minus(text)))
    text = re.sub(r"^(0?[1-9]|1[0-2])[./](?=(19|20)\d\d$)", r"\1-", text)  # a month and its year
    text = re.sub(r"(\d\.\d*?)0+(?= ?%$)", r"\1", text)  # a workbook pads 12.5% to 12.50%
    text = re.sub(r"(?<!\d[-.,/])(?<!\d)(\d+)([.,/])(?=\d+(?![-.,/]?\d))", lambda x: x[1] + _MARKS[x[2]], text)
    # The dash of 7.- and 500/- stands for no cents.
    text = re.sub(r"^\((\W?\d[^()]*)\)$|^(\W?\d[^-]*)(?<![.,/])-$", lambda x: MINUS + (x[1] or x[2]), text)
    spaced = "".join(character if unicodedata.category(character)[0] in "LMNS" else " " for character in text)
    return re.sub(r"(?<=\d) +(?=\d)", "/", spaced).replace(" ", "")


def same_value(said: str, truth: str, match: str | None = None, date_order: str | None = None) -> bool | None:
    """Whether `said` is `truth`. None if that depends on the order of a date's day, month and year.

    Args:
        match: "anls" or "contains" loosens the comparison of text. It never applies to a number or a date.
        date_order: one of `quantities.DATE_ORDERS`, for the dates that could be read in several.
    """
    if fold(said) == fold(truth):
        return True
    if is_quantity(truth):
        return same_quantity(said, truth, date_order)
    loosely = match in ("anls", "contains") and bool(truth.strip()) and matches(said, truth, match or "")
    return loosely or _letters_and_digits(said) == _letters_and_digits(truth)
