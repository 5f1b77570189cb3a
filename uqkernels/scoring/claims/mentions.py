"""Finding the claims in an answer's text: the statements of its prose, its JSON values, or a whole short answer."""

import re
from collections.abc import Iterator

from uqkernels.errors import InputError
from uqkernels.scoring.claims import english, lexicon, prose, questions
from uqkernels.scoring.claims.claim import Mention
from uqkernels.scoring.claims.statements import statements
from uqkernels.text.alignment import Range, final_start, words
from uqkernels.text.json_leaves import Leaf, find_leaves
from uqkernels.text.tagged_leaves import find_tagged

SHORT_ANSWER_WORDS = 4
# What a longer answer may open with, and which answers the question by itself: "No, there is..." or "B. a truck".
_VERDICT = re.compile(
    r"[\s*]*(?:((?i:yes|no))(?=\**[,.!:;]| (?i:there|it|he|she|they|I|the|this|that)\b)"
    r"|(?:Answer: )?\(?([A-F])[.)](?= ))"
)
_JSON_OPENING = re.compile(r'\s*(?:```\w*\s*)?\[?\s*\{\s*"')
_NUMBER = re.compile(r"(?:(?<![\w-])-)?[A-Za-z]*\d+(?:[.,:/-]?[A-Za-z]*\d+)*[A-Za-z]*")  # 3.50, 10:30, 12/01/19, A380
_SEVERAL_VALUES = re.compile(r"\d\S*(?:(?<![A-Za-z]{3} \d)(?<![A-Za-z]{3} \d\d), |; ?|\s+and\s+|\s*\n\s*)\D*\d|<\w|\|")
_SENTENCE_PUNCTUATION = " \t\r\n.,;:!。\uff0c\uff01\u0964*`"
_FILLERS = {"a", "an", "are", "in", "is", "of", "the", "this", "?", *lexicon.THE_PICTURE} - {"answer"}
_INDEX = re.compile(r"\[\d+\]")


def _trimmed(text: str, start: int, stop: int) -> Range:
    piece = text[start:stop].rstrip(_SENTENCE_PUNCTUATION)
    return start + len(piece) - len(piece.lstrip(" \t\r\n*`")), start + len(piece)


def is_english(text: str) -> bool:
    return prose.language(text) == "en"


def _in_prose(text: str, first: int) -> Iterator[Mention]:
    """In order of precedence: a later one that overlaps an earlier one does not count."""
    plain = prose.without_markup(text, first)
    for found in (*prose.QUOTED.finditer(plain), *prose.ADDRESS.finditer(plain)):
        start, stop = _trimmed(text, *found.span(found.lastindex or 0))
        yield Mention(start, stop, "quote", topic=text[start:stop])
    plain = prose.without_quotations(plain)  # quoted text may be in any language
    numbers = [Mention(*found.span(), "number") for found in _NUMBER.finditer(plain)]
    if (language := prose.language(plain)) != "en":
        known, folded = (
            prose.function_words().get(language, set()),
            ((x, text[slice(*x)].casefold()) for x in words(plain)),
        )
        yield from numbers
        yield from (Mention(*span, "word", word, word) for span, word in folded if word not in known)
        return
    stated = [own for sentence in prose.parsed(plain) for own in statements(*sentence)]
    counts = {(own.start, own.stop): own for own in stated if own.kind == "number"}
    yield from (counts.get((own.start, own.stop), own) for own in numbers)
    yield from stated


def _field_mentions(text: str, leaves: list[Leaf]) -> list[Mention]:
    """A value of a list's item shares its topic with the same value of an earlier item that it may be a copy of.

    Equal numbers are common in items that differ, so a value without letters counts only if the item agrees so far.
    """
    found, so_far = [], dict[str, str]()
    for leaf in leaves:
        value, item = text[leaf.start : leaf.stop], leaf.path.rpartition("]")[0]
        so_far[item] = f"{so_far.get(item, '')}\0{value}"
        is_text = isinstance(leaf.value, str) and any(map(str.isalpha, value))
        topic = f"{_INDEX.sub('[]', leaf.path)}={value if is_text else so_far[item]}" if item else ""
        found.append(Mention(leaf.start, leaf.stop, "field", leaf.path, topic))
    return found


def _fields(text: str, first: int, cut_off: bool) -> list[Mention]:
    if tagged := find_tagged(text, first):
        return _field_mentions(text, tagged)
    if not re.compile(r'\{\s*"').search(text, first):  # a list such as "[1]" in prose is no JSON answer
        return []
    try:
        return _field_mentions(text, find_leaves(text, first, cut_off))
    except InputError:
        return []


def _is_one_value(answer: str) -> bool:
    """Whether it is a name or a value, such as "a red bus", and neither a sentence nor a list of values."""
    if len(words(answer)) > SHORT_ANSWER_WORDS or _SEVERAL_VALUES.search(answer):
        return False
    if len(words(answer)) < 2 or answer.isupper() or not is_english(answer):
        return True
    tagged = english.tag(answer, (0, len(answer)))
    is_sentence = any(word.tag in english.FINITE for word in tagged[1:]) and tagged[0].tag in (
        "AT0",
        "EX0",
        "PNP",
        "DT0",
    )
    return not is_sentence and not _VERDICT.match(answer)


def _new_words(text: str, first: int, question: str, found: list[Mention]) -> Mention | None:
    """What a one-sentence answer adds to an open question: "a bat" of "The man is holding a bat."."""
    sentences = prose.parsed(prose.without_quotations(prose.without_markup(text, first)))
    if len(sentences) == 1 and (chosen := questions.choice_in(question, text[first:])):
        start, stop = first + chosen[0], first + chosen[1]
        if not any(word.folded in (*lexicon.NEGATIONS, "no") and word.stop <= start for word in sentences[0].words):
            return Mention(start, stop, "answer", topic=question)
    if len(sentences) != 1 or not re.match(r"\W*(what|which|who|where)\b", question, re.IGNORECASE):
        return None
    asked = {english.name_of(word) for word in english.tag(question, (0, question.find("?") + 1))}
    sentence = sentences[0].words
    new = [
        index
        for index, word in enumerate(sentence)
        if word.tag.startswith(("N", "AJ", "VV", "CRD"))
        and english.name_of(word) not in asked
        and word.folded not in lexicon.FRAMING
    ]
    # If it repeats none of the question, it describes the image and does not fill in a blank.
    fills_in = any(word.tag == "PNP" or english.name_of(word) in {*asked, "answer"} - _FILLERS for word in sentence)
    if not new or new[-1] - new[0] >= SHORT_ANSWER_WORDS or not fills_in:
        return None
    if any(word.folded in (*lexicon.NEGATIONS, "no") for word in sentence[: new[-1]]):  # "It is not blue"
        return None
    start, stop = sentence[new[0]].start, sentence[new[-1]].stop
    inside = [own for own in found if own.start < stop and start < own.stop]
    if any(own.kind in ("absence", "quote", "number") for own in inside) or {x.kind for x in inside} == {"attribute"}:
        return None
    return Mention(
        min([start, *(x.start for x in inside)]), max([stop, *(x.stop for x in inside)]), "answer", topic=question
    )


def _apart(text: str, mentions: list[Mention]) -> list[Mention]:
    taken, found = bytearray(len(text)), []
    for mention in mentions:
        if mention.start < mention.stop and not any(taken[mention.start : mention.stop]):
            taken[mention.start : mention.stop] = b"\1" * (mention.stop - mention.start)
            found.append(mention)
    return sorted(found, key=lambda mention: mention.start)


def can_be_judged(mention: Mention, foreign: bool, describes: bool) -> bool:
    """False if the signals would say nothing about `mention`, which then counts as unchecked.

    Args:
        foreign: somebody else wrote the text.
        describes: it is a description, and not the answer to a narrower question.
    """
    # A year, an age or a title need not be in the image, and a small model hardly tells a wrong count from a right one.
    if describes and mention.kind in ("number", "quote"):
        return not foreign and not mention.about
    if not foreign:  # what the model itself chose has beaten its rivals already
        return mention.kind != "relation" and not (describes and mention.kind == "attribute")
    return mention.kind != "word"


def find_mentions(
    text: str, thinking: bool = False, cut_off: bool = False, short: bool = True, question: str | None = None
) -> list[Mention]:
    """The claims of `text`, in order. They do not overlap, and none lies in a thinking model's reasoning.

    Args:
        thinking: the prompt opened the reasoning, so the text starts inside it.
        cut_off: the text may end in the middle of a JSON value.
        short: take an answer of a few words as one claim, and so a yes, a no or a letter that opens a longer one.
        question: what was asked. With `short`, the words with which a sentence answers it are one claim too.
    """
    if (first := final_start(text, thinking)) is None:
        return []
    if (fields := _fields(text, first, cut_off)) or _JSON_OPENING.match(text, first):  # broken JSON claims nothing
        return fields
    start, stop = _trimmed(text, first, len(text))
    if short and _is_one_value(text[start:stop]):
        return [Mention(start, stop, "answer")] if start < stop else []
    if short and (verdict := _VERDICT.match(text, first)):
        opening = Mention(*verdict.span(verdict.lastindex or 0), "answer")
        return _apart(text, [opening, *_in_prose(text, verdict.end() + 1)])
    found = _apart(text, list(_in_prose(text, first)))
    core = _new_words(text, first, question, found) if short and question and is_english(text[first:]) else None
    return found if core is None else _apart(text, [core, *found])
