"""Compares two amounts, or two dates, by their values and not by how they are written."""

import calendar
import contextlib
import datetime
import re
from decimal import Decimal
from typing import NamedTuple

from uqkernels.evaluation._extra import require
from uqkernels.text.wording import MINUS, fold

DATE_ORDERS = ("dmy", "mdy", "ymd")
MONTHS = {x[n].lower(): n for x in (calendar.month_name, calendar.month_abbr) for n in range(1, 13)} | {"sept": 9}
_PART = r"(\d{1,4}(?:st|nd|rd|th)?|[a-z]{3,9})"
_DATE = re.compile(r"(?:\s*[-/.,]\s*|\s+|(?<=\d)(?=[a-z]{3})|(?<=[a-z]{3})(?=\d))".join([_PART] * 3) + r"\.?")
_CODES = (
    "rm|rs|kr|usd|eur|gbp|myr|sgd|jpy|cny|inr|cad|aud|chf|brl|mxn|pln|czk|huf|sek|nok|dkk|nzd|hkd|zar|aed|idr|krw|thb|"
    "zł|kč|lei|rp|円|元"
)
_CURRENCY = rf"(?:(?:us|hk|nz|nt|mx|[acrs])?\$|[€£¥฿\u20a0-\u20c0]|(?:{_CODES})\.?)"
# Accounts write a negative amount as 7.00- or (7.00) too.
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)\s*(?P<before>{_CURRENCY})?\s*(?P<open>\(\s*(?P<inside>{_CURRENCY})?\s*)?(?P<minus>-?)"
    rf"(?P<digits>[\d.,' ]*\d)\s*(?P<debit>-?)\s*(?P<after>{_CURRENCY})?\s*"
    rf"(?(open)\)\s*(?P<last>{_CURRENCY})?|(?P<end>-?))\.?"
)
# The same with a unit, which stands inside or after the marks: 7.5%-, 7.00- kg, (7.5%) and (7.00) kg.
_UNIT = r" ?(?:%|[^\W\d]{1,3})"
_DEBITS_WITH_UNITS = (
    r"(\d[\d.,]*(?<=\d))-( [^\W\d]{1,3}|%)", r"(\d[\d.,]*(?<=\d))( [^\W\d]{1,3}|%)-",
    rf"\((\d+[.,][\d.,]+|\d+(?=%))({_UNIT})\)", rf"\((\d+[.,][\d.,]+)\)({_UNIT})",
)  # fmt: skip
_LOCALES = ("en_US", "en_IN", "de_DE")  # the first in which the digits are a number counts, so "1,234" is over 1,000
_SPREADSHEET_DAY_0 = datetime.date(1899, 12, 30)
_LONGEST_VALUE = 64  # characters of a number or a date

_Date = tuple[int, int, int]  # the year as it was written, the month and the day


class _Amount(NamedTuple):
    value: Decimal
    currency: str
    padding: int  # the zeros in front of a whole number, which tell the serial number 007 from 7


def _number(digits: str) -> Decimal | None:
    require("babel")
    from babel.numbers import get_group_symbol, parse_decimal

    for locale in _LOCALES:
        with contextlib.suppress(ValueError, ArithmeticError):
            return parse_decimal(re.sub("[' ]", get_group_symbol(locale), digits), locale, strict=True)
    return None


def _amount(text: str) -> _Amount | None:
    if not (found := _AMOUNT.fullmatch(text)) or (value := _number(digits := found["digits"].strip())) is None:
        return None
    is_negative = found["open"] or "-" in found.group("sign", "minus", "debit", "end")
    currency = next(filter(None, found.group("before", "inside", "after", "last")), "").rstrip(".")
    padding = len(digits) - len(digits.lstrip("0") or "0") if digits.isdigit() else 0
    return _Amount(value.copy_negate() if is_negative else value, currency, padding)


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
            written = f"{year} {MONTHS.get(month, month)} {day}"
            date = datetime.datetime.strptime(written, "%y %m %d" if len(year) == 2 else "%Y %m %d")
            readings[order] = (int(year), date.month, date.day)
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


def is_debit(text: str) -> bool:
    """Whether `text` is a negative amount as accounts write it. "(7)" is only a number, and "(1,2)" a pair."""
    text = _plain(text)
    marked = re.search(r"\d\W*-|\(", text) and not re.fullmatch(r"\(\d+(,\d)?\)\.?", text)
    return bool(marked and len(text) <= _LONGEST_VALUE and _amount(text))


def with_minus(text: str) -> str:
    """`text`, but with a minus sign in front if it is a negative measure as accounts write it, such as (7.5%)."""
    matches = (re.fullmatch(pattern, text.strip()) for pattern in _DEBITS_WITH_UNITS if len(text) <= _LONGEST_VALUE)
    return next((f"-{found[1]}{found[2]}" for found in matches if found), text)


def is_date(text: str) -> bool:
    return len(text := _plain(text)) <= _LONGEST_VALUE and bool(_readings(text))


def same_quantity(said: str, truth: str, date_order: str | None = None) -> bool | None:
    """Whether `said` is the amount or the date `truth`. None if the order of day, month and year would decide it."""
    said, truth = _plain(said), _plain(truth)
    if len(said) > _LONGEST_VALUE:
        return False
    if re.fullmatch(r"[2-6]\d{4}", truth) and _readings(said):  # a spreadsheet's date that has lost its format
        truth = str(_SPREADSHEET_DAY_0 + datetime.timedelta(days=int(truth)))
    if dates := _readings(truth):
        return bool(own := _readings(said)) and _same_date(own, dates, date_order)
    given, amount = _amount(said), _amount(truth)
    return given is not None and amount is not None and _same_amount(given, amount)
