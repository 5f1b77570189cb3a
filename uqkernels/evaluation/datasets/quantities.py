"""Compares two amounts, or two dates, by their values and not by how they are written."""

import contextlib
import datetime
import re
from decimal import Decimal
from typing import NamedTuple

from uqkernels.wording import MINUS, fold

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {x: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for x in (name, name[:3])} | {"sept": 9}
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
            date = (int(year), MONTHS.get(month) or int(month), int(day))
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


def _plain(text: str) -> str:
    return fold(text).replace(MINUS, "-")


def is_quantity(text: str) -> bool:
    """Whether the whole of `text` is an amount or a date."""
    return len(text := _plain(text)) <= _LONGEST_VALUE and bool(_readings(text) or _amount(text))


def is_date(text: str) -> bool:
    return len(text := _plain(text)) <= _LONGEST_VALUE and bool(_readings(text))


def same_quantity(said: str, truth: str, date_order: str | None = None) -> bool | None:
    """Whether `said` is the amount or the date `truth`. None if the order of day, month and year would decide it."""
    said, truth = _plain(said), _plain(truth)
    if len(said) > _LONGEST_VALUE:
        return False
    if dates := _readings(truth):
        return bool(own := _readings(said)) and _same_date(own, dates, date_order)
    given, amount = _amount(said), _amount(truth)
    return given is not None and amount is not None and _same_amount(given, amount)
