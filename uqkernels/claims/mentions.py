"""Finding the claims in an answer's text: objects, numbers and quoted text, a JSON value, or a whole short answer."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from uqkernels.claims import english
from uqkernels.claims.claim import Kind
from uqkernels.errors import InputError
from uqkernels.json_leaves import find_leaves
from uqkernels.text import REASONING, Range, sentences, words

SHORT_ANSWER_WORDS = 4
_QUOTED = re.compile(r'"([^"\n]{1,200})"|“([^”\n]{1,200})”|«([^»\n]{1,200})»|「([^」\n]{1,200})」|„([^“\n]{1,200})“')
_NUMBER = re.compile(r"(?:(?<![\w-])-)?[A-Za-z]*\d+(?:[.,:/-]?[A-Za-z]*\d+)*[A-Za-z]*")  # 3.50, 10:30, 12/01/19, A380
_LIST_MARKER = re.compile(r"^[ \t#*]*\d+[.)](?=\s|$)", re.MULTILINE)
_SENTENCE_PUNCTUATION = " \t\r\n.,;:!。\uff0c\uff01\u0964*`"


@dataclass(frozen=True)
class Mention:
    """The characters `start` to `stop` of an answer make a claim.

    `name` is the object that the check asks about, or a field's path. Mentions of one object share it.
    """

    start: int
    stop: int
    kind: Kind
    name: str = ""


def final_start(text: str, thinking: bool) -> int:
    """Where the answer proper starts, after any reasoning. It is the text's end if the reasoning was cut off."""
    opening, closing = REASONING
    _, closed, rest = text.rpartition(closing)
    return len(text) if opening in rest or (thinking and not closed) else len(text) - len(rest)


def _trimmed(text: str, start: int, stop: int) -> Range:
    piece = text[start:stop].rstrip(_SENTENCE_PUNCTUATION)
    return start + len(piece) - len(piece.lstrip(" \t\r\n*`")), start + len(piece)


@functools.cache
def _function_words() -> dict[str, set[str]]:
    import stopwordsiso  # it reads all its lists as it is imported

    return {language: stopwordsiso.stopwords(language) for language in sorted(stopwordsiso.langs())}


def _language(own: list[str]) -> str:
    """The language whose function words the text has most of. A bare list of words in ASCII is taken for English."""
    spelled = [word for word in own if word.isalpha()]
    counts = {language: sum(word in known for word in spelled) for language, known in _function_words().items()}
    best = max(counts, key=lambda language: (counts[language], language == "en"))
    if 4 * counts[best] <= len(spelled) and all(map(str.isascii, spelled)):
        return "en"
    return best if counts[best] else ""


def is_english(text: str) -> bool:
    return _language([text[start:stop].casefold() for start, stop in words(text)]) == "en"


def _in_prose(text: str, first: int) -> Iterator[Mention]:
    """In order of precedence: a later one that overlaps an earlier one does not count."""
    for found in _QUOTED.finditer(text, first):
        yield Mention(*_trimmed(text, *found.span(found.lastindex or 0)), "quote")
    # Quoted text may be in any language, and a list's own numbers claim nothing.
    plain = _LIST_MARKER.sub(lambda found: " " * len(found[0]), text)
    unquoted = _QUOTED.sub(lambda found: " " * len(found[0]), plain[first:])
    spans = [(first + start, first + stop) for start, stop in words(unquoted)]
    yield from (Mention(first + found.start(), first + found.end(), "number") for found in _NUMBER.finditer(unquoted))
    folded = [text[slice(*span)].casefold() for span in spans]
    if (language := _language(folded)) != "en":
        known = _function_words().get(language, set())
        yield from (Mention(*span, "word", word) for span, word in zip(spans, folded, strict=True) if word not in known)
        return
    for start, stop in sentences(plain[first:]):
        tagged = english.tag(plain, (first + start, first + stop))
        yield from (Mention(*span, "number") for span in english.number_words(tagged))
        yield from (Mention(start, stop, "object", name) for start, stop, name in english.things(tagged))


def _fields(text: str, first: int, cut_off: bool) -> list[Mention]:
    if not re.compile(r'\{\s*"').search(text, first):  # a list such as "[1]" in prose is no JSON answer
        return []
    try:
        return [Mention(leaf.start, leaf.stop, "field", leaf.path) for leaf in find_leaves(text, first, cut_off)]
    except InputError:
        return []


def find_mentions(text: str, thinking: bool = False, cut_off: bool = False, short: bool = True) -> list[Mention]:
    """The claims of `text`, in order. They do not overlap, and none lies in a thinking model's reasoning.

    Args:
        thinking: the prompt opened the reasoning, so the text starts inside it.
        cut_off: the text may end in the middle of a JSON value.
        short: take an answer of a few words as one claim.
    """
    first = final_start(text, thinking)
    if fields := _fields(text, first, cut_off):
        return fields
    start, stop = _trimmed(text, first, len(text))
    if short and len(words(text[start:stop])) <= SHORT_ANSWER_WORDS:
        return [Mention(start, stop, "answer")] if start < stop else []
    taken, found = bytearray(len(text)), []
    for mention in _in_prose(text, first):
        if mention.start < mention.stop and not any(taken[mention.start : mention.stop]):
            taken[mention.start : mention.stop] = b"\1" * (mention.stop - mention.start)
            found.append(mention)
    return sorted(found, key=lambda mention: mention.start)
