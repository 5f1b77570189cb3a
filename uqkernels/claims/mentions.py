"""Finding the claims in an answer's text: objects, numbers and quoted text, a JSON value, or a whole short answer."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from uqkernels.claims import english
from uqkernels.claims.claim import Kind
from uqkernels.errors import InputError
from uqkernels.json_leaves import find_leaves
from uqkernels.tagged_leaves import find_tagged
from uqkernels.text import Range, final_start, sentences, words

SHORT_ANSWER_WORDS = 4
# A quotation mark after a digit means inches, and an apostrophe inside a word opens nothing.
_QUOTED = re.compile(
    r"""(?<!\d)"([^"\n]{1,200})"|(?<!\w)'(\w[^'\n]{0,60})'(?!\w)"""
    r"|“([^”\n]{1,200})”|«([^»\n]{1,200})»|「([^」\n]{1,200})」|„([^“\n]{1,200})“"
)
# What a longer answer may open with, and which answers the question by itself: "No, there is..." or "B. a truck".
_VERDICT = re.compile(r"[\s*]*(?:((?i:yes|no))(?=\**[,.!:;])|(?:Answer: )?\(?([A-F])[.)](?= ))")
_JSON_OPENING = re.compile(r'\s*(?:```\w*\s*)?\[?\s*\{\s*"')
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


def _trimmed(text: str, start: int, stop: int) -> Range:
    piece = text[start:stop].rstrip(_SENTENCE_PUNCTUATION)
    return start + len(piece) - len(piece.lstrip(" \t\r\n*`")), start + len(piece)


@functools.cache
def _function_words() -> dict[str, set[str]]:
    import stopwordsiso  # it reads all its lists as it is imported

    return {language: stopwordsiso.stopwords(language) for language in sorted(stopwordsiso.langs())}


def _language(own: list[str]) -> str:
    """The language whose function words the text has most of, or "" if there is none."""
    spelled = [word for word in own if word.isalpha()]
    # "Hat" and "man" are function words in German, so those that English has too count for English alone.
    foreign = [word for word in spelled if not english.is_common(word)]
    if all(map(str.isascii, foreign)) and not _has_foreign_function_words(foreign, len(spelled)):
        return "en"
    counts = {language: sum(word in known for word in spelled) for language, known in _function_words().items()}
    best = max(counts, key=lambda language: (counts[language], language == "en"))
    return best if counts[best] else ""


def _has_foreign_function_words(foreign: list[str], words: int) -> bool:
    return any(8 * sum(word in known for word in foreign) >= max(words, 1) for known in _function_words().values())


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
    if tagged := find_tagged(text, first):
        return [Mention(leaf.start, leaf.stop, "field", leaf.path) for leaf in tagged]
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
        short: take an answer of a few words as one claim, and so a yes, a no or a letter that opens a longer one.
    """
    if (first := final_start(text, thinking)) is None:
        return []
    if (fields := _fields(text, first, cut_off)) or _JSON_OPENING.match(text, first):  # broken JSON claims nothing
        return fields
    start, stop = _trimmed(text, first, len(text))
    if short and len(words(text[start:stop])) <= SHORT_ANSWER_WORDS:
        return [Mention(start, stop, "answer")] if start < stop else []
    taken, found = bytearray(len(text)), []
    if short and (verdict := _VERDICT.match(text, first)):
        found.append(Mention(*verdict.span(verdict.lastindex or 0), "answer"))
        first = verdict.end() + 1
    for mention in _in_prose(text, first):
        if mention.start < mention.stop and not any(taken[mention.start : mention.stop]):
            taken[mention.start : mention.stop] = b"\1" * (mention.stop - mention.start)
            found.append(mention)
    return sorted(found, key=lambda mention: mention.start)
