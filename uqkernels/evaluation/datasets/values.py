"""Decides whether a value that was read from a document is the true one. Numbers and dates match by value.

>>> same_value("RM 1,234.50", "1234.5"), same_value("29 Mar 2018", "2018-03-29")
(True, True)
>>> same_value("2019-01-09", "09/01/2019"), same_value("2019-01-09", "09/01/2019", date_order="dmy")
(None, True)
"""

import contextlib
import datetime
import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from uqkernels.evaluation.datasets.labels import matches

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {x: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for x in (name, name[:3])} | {"sept": 9}
_PART = r"(\d{1,4}(?:st|nd|rd|th)?|[a-z]{3,9})"
_DATE = re.compile(r"(?:\s*[-/.,]\s*|\s+|(?<=\d)(?=[a-z]{3})|(?<=[a-z]{3})(?=\d))".join([_PART] * 3) + r"\.?")
_CODES = "rm|rs|kr|usd|eur|gbp|myr|sgd|jpy|cny|inr|cad|aud|chf"
_CURRENCY = rf"(?:(?:us|[acs])?\$|[€£¥₹₩]|(?:{_CODES})\.?)"
_AMOUNT = re.compile(rf"([-+]?)\s*({_CURRENCY})?\s*(-?)([\d.,' ]*\d)\s*({_CURRENCY})?\.?")
# Each is digits with perhaps marks between the thousands, and then a fraction. "1,234" is a thousand and more.
_NOTATIONS = (
    re.compile(r"([1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d*)(?:\.(\d+))?"),
    re.compile(r"([1-9]\d{0,2}(?:[.' ]\d{3})+|\d+)(?:,(\d+))?"),
)
_LONGEST_VALUE = 64  # characters of a number or a date

_Date = tuple[int, int, int]  # the year as it was written, the month and the day


class _Amount(NamedTuple):
    value: Decimal
    currency: str
    padding: int  # the zeros in front of a whole number, which tell the serial number 007 from 7


def _amount(text: str) -> _Amount | None:
    found = _AMOUNT.fullmatch(text)
    number = found and next(filter(None, (notation.fullmatch(found[4]) for notation in _NOTATIONS)), None)
    if not found or not number:
        return None
    whole, sign = re.sub(r"\D", "", number[1]), "-" if "-" in (found[1], found[3]) else ""
    padding = 0 if number[2] else len(whole) - len(whole.lstrip("0") or "0")
    return _Amount(Decimal(f"{sign}0{whole}.{number[2] or 0}"), (found[2] or found[5] or "").rstrip("."), padding)


def _same_amount(a: _Amount, b: _Amount) -> bool:
    """A symbol and a code, such as $ and USD, are not compared."""
    comparable = a.currency and b.currency and a.currency.isalpha() == b.currency.isalpha()
    return (a.value, a.padding) == (b.value, b.padding) and not (comparable and a.currency != b.currency)


def _readings(text: str) -> dict[str, _Date]:
    """The date that `text` is in each order of day, month and year in which it is one."""
    found, readings = _DATE.fullmatch(text), {}
    for order in DATE_ORDERS if found else ():
        assert found is not None
        year, month, day = (found[1 + order.index(letter)] for letter in "ymd")
        day = re.sub(r"(?<=\d)(st|nd|rd|th)", "", day)
        with contextlib.suppress(ValueError):
            date = (int(year), _MONTHS.get(month) or int(month), int(day))
            datetime.date(date[0] + 2000 * (len(year) == 2), *date[1:])
            if len(year) in (2, 4):
                readings[order] = date
    return readings


def _same_day(a: _Date, b: _Date) -> bool:
    return a[1:] == b[1:] and (a[0] == b[0] or (min(a[0], b[0]) < 100 and a[0] % 100 == b[0] % 100))


def _same_date(said: dict[str, _Date], truth: dict[str, _Date], date_order: str | None) -> bool | None:
    """Both are read in one order, unless one of them can be read in only one way. None if the order would decide."""
    if date_order is None and any(_same_day(said[order], truth[order]) for order in said.keys() & truth.keys()):
        return True  # the same parts in the same places, as in 9/1/19 and 09-01-2019
    verdicts, possible = set(), said.keys() | truth.keys()
    for order in {date_order or ""} & possible or possible:
        ours, theirs = ({own[order]} if order in own else set(own.values()) for own in (said, truth))
        verdicts |= {_same_day(a, b) for a in ours for b in theirs}
    return verdicts.pop() if len(verdicts) == 1 else None


def _letters_and_digits(text: str) -> str:
    """Without spaces and punctuation, but for one mark wherever they stood between two digits: 3/2 is not 32."""
    signed = re.sub(r"^-(?=\d)", "\u2212", text)  # a symbol, so that it stays
    spaced = "".join(character if unicodedata.category(character)[0] in "LMNS" else " " for character in signed)
    return re.sub(r"(?<=\d) +(?=\d)", "/", spaced).replace(" ", "")


def same_value(said: str, truth: str, match: str | None = None, date_order: str | None = None) -> bool | None:
    """Whether `said` is `truth`. None if that depends on the order of a date's day, month and year.

    Args:
        match: "anls" or "contains" loosens the comparison of text. It never applies to a number or a date.
        date_order: one of `DATE_ORDERS`, for the dates that could be read in several.
    """
    said, truth = (unicodedata.normalize("NFKC", x).casefold().replace("\u2212", "-").strip() for x in (said, truth))
    if said == truth:
        return True
    short = len(said) <= _LONGEST_VALUE
    if len(truth) <= _LONGEST_VALUE and (dates := _readings(truth)):
        if not short or not (own := _readings(said)):
            return False
        return _same_date(own, dates, date_order)
    if len(truth) <= _LONGEST_VALUE and (amount := _amount(truth)):
        return short and (given := _amount(said)) is not None and _same_amount(given, amount)
    loosely = match in ("anls", "contains") and bool(truth) and matches(said, truth, match or "")
    return loosely or _letters_and_digits(said) == _letters_and_digits(truth)
