"""Compares short answers as text: whether two say the same, and which option of a question one names.

>>> same("The U.S.A.", "usa"), same("Two.", "2.0"), same("$5", "5"), same("$5", "€5"), same("y = -x", "y = x")
(True, True, True, False, False)

Case, articles and punctuation are ignored, and numbers count by value. Whatever changes the meaning stays: vowel
marks, signs, exponents and mathematical symbols.
"""

import string
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import regex

LETTERS = string.ascii_uppercase
CHOICE_INSTRUCTION = "Answer with the letter."
MINUS = "\N{MINUS SIGN}"

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_SYNONYMS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"÷": "/"}
_SPELLINGS = {
    "<=": "≤", ">=": "≥", "!=": "≠", "⩽": "≤", "⩾": "≥", "+/-": "±", "->": "→", "\u2044": "/", "\u2215": "/",
    "\u00d7": "*", "\u22c5": "*", "\u2019": "'", "\u2032\u2032": '"', "\u2032": "'", "\u201c": '"', "\u201d": '"',
    "i\u0307": "i",
}  # fmt: skip

# These come before NFKC, which would make 102 of 10², and 11/2 of 1½.
_BEFORE_NFKC = (
    (r"[\u2070\u00b9\u00b2\u00b3\u2071-\u207f]+", r"^\g<0>"),
    (r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e\u2080-\u2089])", " "),
    (r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))(?<!\d{4}.)", ""),  # a narrow space between thousands
    (r"[\p{Cf}\p{Variation_Selector}]", ""),
    (r"^\s*[\u2212\u2013]\s+(?=\d)", "-"),  # a hyphen there may be a list's bullet
)
_AFTER_NFKC = (
    (r"\p{Dash}", "-"),
    (r"(?<=(?<!\p{L})(?:[kcm]?m|ft|in))\^(?=[23])", ""),  # m² is often typed as m2
    (r"(?<=^|[=<>≤≥≠(\[{^,+/]\s*)-(?=[\p{L}\p{Sc}\d(√∞]|\.\d)|(?<=[=<>≤≥≠(^]\s*)-\s+", MINUS),
)
_COORDINATE = rf"[\d./^+xyzπ√{MINUS}-]+"
_IN_AN_ANSWER = (
    (r"^=|(?<=\p{L})'|'(?=\p{L})|(?<=\d)'(?=\d{3}(?!\d))|(?<![\w)]\s*)\+(?=\d)", ""),
    (r"""(?<!\w)(["'])([^"']*)\1""", r" \2 "),  # quotation marks, which are not feet or inches
    (r"\b(?:\p{L}\. ){1,20}\p{L}\.|\b(?:\p{L}{1,2}\.){1,20}\p{L}\b", lambda found: regex.sub("[. ]", "", found[0])),
    # An article, but not the letter in "A4", "A, C", "A and B" or "vitamin A".
    (r"""\b(?:an?|the) (?!(?:and|or) )(?=[ "'*`#\p{Ps}\p{Pi}\p{Sc}]*\.?\w)|(?<=\p{L}-)(?:an?|the)-(?=\p{L}{2})""", ""),
    (r"(?<![\w.)])-(?=\p{Sc}?\.?\d)|(?<=\p{Sc})-|(?<=\s)-(?=\p{L}\b(?<!\w{2}\s-.))", MINUS),
    (r"(?<=\b(?:\p{L}|ab|\d+))-(?=[.,;]|$)", MINUS),  # a grade, a blood group or a debit
    (r"(?<=\b(?:\p{L}|\d+)\s?)\*(?=\s?(?:\p{L}\b|\d))", " x "),
    (r"\((?=[^()\[\]]{1,40},[^()\[\]]{1,40}\])", "⟨("),  # the open end of a half-open interval
    (r"(?<=\[[^()\[\]]{1,40},[^()\[\]]{1,40})\)", ")⟩"),
    # In a tuple, a comma separates: (1,2) is not 1.2.
    (rf"[(\[{{]{_COORDINATE}(?:,(?!0\d){_COORDINATE})+[)\]}}]", lambda found: found[0].replace(",", ", ")),
)
# A formula has an operator, and no word but a function's name. In one, these marks are no longer punctuation.
_FORMULA = regex.compile(
    r"(?=.*[\w)]\s*[=+^<>≤≥≠]\s*\S|.*[π√]|.*\d ?- ?\d*[xyzn]\b|[^|]*\|[^| ]+\|)"
    r"(?!.*\b(?!sin|cos|tan|log|exp|sqrt)\p{L}{3})"
)
_IN_A_FORMULA = (
    (rf"[-{MINUS}]\s*", MINUS),
    (r"(?<=[\w)]\s*)\*(?=\s*[\w(])", " x "),
    ("/", "÷"),
    (r"\|", "\u2223"),
    (rf"(?!^\([^()]*\)$)\(([^()]*\w\s*[+{MINUS}][^()]*)\)", r"⟨\1⟩"),  # only the brackets around a sum matter
)
_NOTATIONS = (  # each with what stands between its thousands
    (r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d+)?", ","),
    (r"[1-9]\d{0,2}(?:\.\d{3})+,\d+|\d+,\d+", "."),
)
_TOKEN = regex.compile(
    r"(?P<dotted>\d+(?:\.\d+){2,})"  # a date or a version
    rf"|(?P<sign>{MINUS})?(?:(?P<before>\p{{Sc}}) ?(?P<sign>{MINUS})?)?"
    r"(?P<number>(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\w))?)(?P<after> ?(?:\p{Sc}(?! ?\d)|[%‰°])|['\"])?"
    r"|(?P<word>[\p{L}\p{M}\p{Nl}\p{No}]+)|(?P<picture>\p{So}+)"
    r"|(?<=\d):(?=\d)|(?<=\b(?:\p{L}|\d+)\s?)/(?=\s?(?:\p{L}\b|\d))|(?<=\p{L})#|[\p{Sc}^⟨⟩]|(?![~|])\p{Sm}"
)
_LEAD_IN = regex.compile(
    r"^\W*(?:the\s+)?(?:(?:final|correct)\s+)?(?:answer|option)(?:\s+is\b\s*:?|\W*?:)[\s*]*", regex.I
)
_BOXED = regex.compile(
    r"<answer>(?P<inner>[^<]*+(?:<(?!/?answer>)[^<]*+)*)</answer>|<\|begin_of_box\|>(?P<inner>.{0,999}?)<\|end_of_box\|>"
    r"|\\boxed\{(?P<inner>(?:[^{}]|\{[^{}]*\})*+)\}",
    regex.S,
)
# "B", "(b)", "B." or "B) a cat"; not the article in "A cat".
_LETTER = regex.compile(r"[\s*]*(?:option\s+)?[(\[]?([a-z])(?:[)\]]|[.:,](?!\w)|[\s*]*$|\s*\n|\s+-\s)", regex.I)
_LISTED = regex.compile(r"^[ \t]*\(?([A-Z])[.):](?:[ \t]+(.*))?$", regex.M)


class Token(NamedTuple):
    """A word, a number in its shortest form, or a symbol.

    `unit` is a sign that goes with it, such as $, % or ♠. It may be left out, but not changed: $5 is 5, and is not €5.
    """

    text: str
    unit: str = ""


def _rewritten(text: str, rules: Sequence[tuple[str, object]]) -> str:
    for pattern, replacement in rules:
        text = regex.sub(pattern, replacement, text)
    return text


def fold(text: str) -> str:
    """`text` in lower case, with one spelling of each character. A dash that can only be a sign becomes `MINUS`."""
    text = " ".join(unicodedata.normalize("NFKC", _rewritten(text, _BEFORE_NFKC)).casefold().split())
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    return _rewritten(text, _AFTER_NFKC)


def _with_plain_numbers(text: str) -> str:
    """Write 1,234.5 and 1.234,5 as 1234.5. A comma before three digits separates thousands, unless it follows 0."""
    for notation, separator in _NOTATIONS:
        pattern = rf"(?<!\d[,.]?)(?:{notation})(?![,.]?\d)"
        text = regex.sub(pattern, lambda found, mark=separator: found[0].replace(mark, "").replace(",", "."), text)
    return text


def _shortest(number: str) -> str:
    digits = format(Decimal(number), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _scan(text: str) -> Iterator[Token]:
    for found in _TOKEN.finditer(text):
        if found["dotted"]:
            yield from (Token(_shortest(part)) for part in found[0].split("."))
        elif found["number"]:
            unit = (found["before"] or "") + (found["after"] or "").strip()
            yield Token(("-" if found["sign"] else "") + _shortest(found["number"]), unit)
        else:
            yield Token("", found[0]) if found["picture"] else Token(_SYNONYMS.get(found[0], found[0]))


def _bare(text: str) -> str:
    """An answer without a leading "Answer:". If a model has marked a part as its answer, that part alone."""
    for _ in range(2):  # a box may stand inside the tags
        text = marked[-1]["inner"] if (marked := list(_BOXED.finditer(text))) else text
    return _LEAD_IN.sub("", regex.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", text))


def tokens(text: str) -> list[Token]:
    """The words, numbers and symbols of an answer."""
    text = _with_plain_numbers(_rewritten(fold(_bare(text)), _IN_AN_ANSWER))
    text = _rewritten(text, _IN_A_FORMULA) if _FORMULA.match(text) else text
    kept: list[Token] = []
    for token in _scan(text):
        if token.text:
            kept.append(token)
        elif kept:
            kept[-1] = Token(kept[-1].text, kept[-1].unit + token.unit)
    return kept or [Token(piece) for piece in text.split()]


def normalise(text: str) -> tuple[str, ...]:
    """The tokens' texts, by which to group answers."""
    return tuple(token.text for token in tokens(text))


def agree(ours: Sequence[Token], theirs: Sequence[Token]) -> bool:
    """Whether two runs of tokens say the same."""
    return len(ours) == len(theirs) and all(
        a.text == b.text and (a.unit == b.unit or not a.unit or not b.unit) for a, b in zip(ours, theirs, strict=True)
    )


def same(answer: str, other: str) -> bool:
    return agree(tokens(answer), tokens(other))


def contains(answer: str, part: str) -> bool:
    """Whether `answer` has the tokens of `part`, side by side."""
    said, wanted = tokens(answer), tokens(part)
    return bool(wanted) and any(agree(said[start : start + len(wanted)], wanted) for start in range(len(said)))


def chosen(answer: str, choices: Sequence[str]) -> int | None:
    """Which choice `answer` names, by its letter or its text. A digit is never an index.

    A capital is a choice's letter even if another choice has it as its text. A small letter is then that text.
    """
    bare = _bare(answer)
    letter = _LETTER.match(bare)
    if letter and letter[1].islower() and bare.strip(" .") in choices:
        return choices.index(bare.strip(" ."))
    if letter and (index := LETTERS.find(letter[1].upper())) in range(len(choices)):
        return index
    said = tokens(answer)
    if not (found := [index for index, choice in enumerate(choices) if said and agree(said, tokens(choice))]):
        return None
    exact = [index for index in found if said == tokens(choices[index])]
    # "5" does not choose between $5 and €5.
    return exact[0] if exact else found[0] if len({choices[index] for index in found}) == 1 else None


def listed_choices(question: str) -> list[str]:
    """The options that a question lists on lines of their own, as "A. red" or "(A) red". Empty if it has none."""
    found = _LISTED.findall(question)
    in_order = len(found) > 1 and LETTERS.startswith("".join(letter for letter, _ in found))
    return [choice.strip() for _, choice in found] if in_order else []
