"""Compares short answers as text: the form in which two are equal, and which option of a question one names."""

import re
import string
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

LETTERS = string.ascii_uppercase
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
# A minus sign belongs to a number unless it joins it to what stands before, as in "3-4" or "F-16".
_NUMBER = r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_DECIMAL_COMMA = re.compile(r"(?<![\d,.])(\d+),(\d{1,2}|\d{4,})(?![\d]|[,.]\d)")
_TOKEN = re.compile(rf"(?P<number>{_NUMBER})|[^\W\d_]+|(?<=\d)[/:,](?=\d)|[<>]|(?<=[^\W\d])[+#]+")
_LEAD_IN = re.compile(r"^\W*(?:the\s+)?(?:(?:final|correct)\s+)?(?:answer|option)(?:\s+is\b\s*:?|\W*?:)[\s*]*", re.I)
# "B", "(b)", "B." or "B) a cat"; not the article in "A cat".
_LETTER = re.compile(r"[\s*]*(?:option\s+)?[(\[]?([a-z])(?:[)\]]|[.:,](?!\w)|[\s*]*$|\s*\n|\s+-\s)", re.I)
_LISTED = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)", re.M)


def normalise(text: str) -> tuple[str, ...]:
    """Split text into words and numbers, dropping case, articles and punctuation but not signs or fractions."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\N{FRACTION SLASH}", "/")
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", _LEAD_IN.sub("", text).casefold())
    text = re.sub(r"-[$€£]", "-", text)
    text = _DECIMAL_COMMA.sub(r"\1.\2", text)
    tokens = []
    for found in _TOKEN.finditer(text):
        if found["number"]:
            digits = format(Decimal(found[0].replace(",", "")), "f")
            tokens.append(digits.rstrip("0").rstrip(".") if "." in digits else digits)
        else:
            tokens.append(_NUMBERS.get(found[0], found[0]))
    kept = [token for token in tokens if token not in ("a", "an", "the")]
    return tuple(kept or tokens or text.split())


def chosen(answer: str, choices: Sequence[str]) -> int | None:
    """Which choice `answer` names, by its letter or its text. A digit is never an index."""
    letter = _LETTER.match(_LEAD_IN.sub("", answer))
    if letter and (index := LETTERS.find(letter[1].upper())) in range(len(choices)):
        return index
    return next((i for i, choice in enumerate(choices) if normalise(choice) == normalise(answer)), None)


def listed_choices(question: str) -> list[str]:
    """The options that a question lists on lines of their own, as "A. red" or "(A) red". Empty if it has none."""
    letters, choices = zip(*found, strict=True) if (found := _LISTED.findall(question)) else ((), ())
    return [choice.strip() for choice in choices] if len(letters) > 1 and LETTERS.startswith("".join(letters)) else []
