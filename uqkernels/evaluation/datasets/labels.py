"""Decides whether an answer is right by comparing its text with the accepted answers."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from uqkernels.evaluation.datasets.items import LETTERS, Item

MATCHES = ("exact", "anls", "contains")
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


def anls(answer: str, truth: str) -> float:
    """DocVQA's similarity: 1 - edit distance / length of the longer text. Case and spacing are ignored."""
    from rapidfuzz.distance import Levenshtein

    a, b = (" ".join(text.casefold().split()) for text in (answer, truth))
    return Levenshtein.normalized_similarity(a, b)


def _contains(said: tuple[str, ...], part: tuple[str, ...]) -> bool:
    return bool(part) and any(said[i : i + len(part)] == part for i in range(len(said)))


def matches(answer: str, truth: str, match: str) -> bool:
    """Whether `answer` is `truth` by the rule `match`, which is one of `MATCHES`."""
    said = normalise(answer)
    if "<AND>" in truth:  # MM-Vet: every part, in any order, each in any of its spellings
        parts = (part.split("<OR>") for part in truth.split("<AND>"))
        return all(any(_contains(said, normalise(one)) for one in part) for part in parts)
    return any(
        said == normalise(one)
        or (match == "anls" and anls(answer, one) > 0.5)
        or (match == "contains" and _contains(said, normalise(one)))
        for one in truth.split("<OR>")
    )


def is_correct(item: Item, answer: str, match: str | None = None) -> bool | None:
    """The answer's label, or None if the item has no label and no true answer. `match` overrides the item's rule."""
    if item.correct is not None or not item.answers:
        return item.correct
    if item.choices:
        index = chosen(answer, item.choices)
        return index is not None and item.choices[index] in item.answers
    return any(matches(answer, truth, match or item.match) for truth in item.answers)
