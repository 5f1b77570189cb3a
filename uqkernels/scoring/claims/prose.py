"""An answer's prose: without its markup and quotations, in sentences, and in a known language."""

import functools
import re
from typing import NamedTuple

from uqkernels.scoring.claims import english, lexicon
from uqkernels.scoring.claims.english import Word
from uqkernels.scoring.claims.phrases import Phrase, noun_phrases
from uqkernels.text.alignment import sentences, words

# A quotation mark after a digit means inches, and an apostrophe inside a word opens nothing.
QUOTED = re.compile(
    r"""(?<!\d)"([^"\n]{1,200})"|(?<!\w)'(\w[^'\n]{0,60})'(?!\w)"""
    r"|“([^”\n]{1,200})”|«([^»\n]{1,200})»|「([^」\n]{1,200})」|„([^“\n]{1,200})“"
)
ADDRESS = re.compile(r"(?<![\w.+-])(?:https?://|www\.|[\w.+-]{1,64}@(?=[\w-]+\.\w))[^\s<>\"]{0,500}[\w/]")
LIST_MARKER = re.compile(r"^[ \t#*]*(\d{1,3})[.)](?=[ \t]+\S)", re.MULTILINE)
_INLINE = re.compile(
    r"</?(?:a|b|i|u|em|strong|span|code|sub|sup)\b[^<>\n]{0,200}>|&#?\w{1,8};|(?<=\])\([^()\s]{1,500}\)"
)
_SENTENCE_END = re.compile(r"[.!?]\W\s+[A-Z]")
_BREAKING = re.compile(r"</?[A-Za-z][\w:-]*(?:\s[^<>]{0,200})?/?>|^```\w*|\|", re.MULTILINE)


class Sentence(NamedTuple):
    words: list[Word]
    phrases: list[Phrase]


def _blanked(pattern: re.Pattern[str], text: str, blank: str = " ") -> str:
    return pattern.sub(lambda found: blank * len(found[0]), text)


def without_markup(text: str, first: int = 0) -> str:
    """`text` with white space for its tags, its list numbers and all before `first`. Each table cell is a line."""
    plain = _blanked(_BREAKING, _blanked(_INLINE, " " * first + text[first:]), "\n")
    return _blanked(LIST_MARKER, plain)


def without_quotations(plain: str) -> str:
    """A quotation keeps its marks, so that the words on its two sides do not join. A web or mail address is one."""

    def blank(found: re.Match[str]) -> str:
        ends_a_sentence = _SENTENCE_END.match(found.string, found.end() - 2) is not None
        return f'"{"." * ends_a_sentence:>{len(found[0]) - 2}}"'

    for pattern in (QUOTED, ADDRESS):
        plain = pattern.sub(blank, plain)
    return plain


@functools.lru_cache(maxsize=64)
def parsed(plain: str) -> list[Sentence]:
    """Claims, `unchecked` and `cleaned` all read the same text, which is tagged once."""
    tagged = (part for own in sentences(plain) for part in english.tag_in_parts(plain, own))
    read = (own if _is_readable(own) else list(map(_untagged, own)) for own in tagged)
    return [Sentence(own, noun_phrases(own)) for own in read]


def _untagged(word: Word) -> Word:
    return word if word.tag == "PUN" else word._replace(tag="UNC")


def _is_readable(sentence: list[Word]) -> bool:
    """False for a sentence in another language: one among English ones, or one too short for `language` to tell."""
    spelled = [word.folded for word in sentence if word.text.isalpha()]
    if len(spelled) < 2 or any(word in lexicon.GRAMMAR or word.endswith("ing") for word in spelled):
        return True
    is_a_list = any(word.text == "," for word in sentence)
    unknown = 0 if is_a_list else sum(not english.is_known(word) for word in spelled)
    return language(" ".join(spelled)) == "en" and 2 * unknown <= len(spelled)


@functools.cache
def function_words() -> dict[str, set[str]]:
    import stopwordsiso  # it reads all its lists as it is imported

    return {language: stopwordsiso.stopwords(language) for language in sorted(stopwordsiso.langs())}


def language(text: str) -> str:
    """The language whose function words the text has most of, or "" if there is none."""
    spelled = [word for start, stop in words(text) if (word := text[start:stop].casefold()).isalpha()]
    # "Hat" and "man" are function words in German, so those that English has too count for English alone.
    foreign = [word for word in spelled if not english.is_common(word)]
    if all(map(str.isascii, foreign)) and not _has_foreign_function_words(foreign, len(spelled)):
        return "en"
    counts = {own: sum(word in known for word in spelled) for own, known in function_words().items()}
    counts["en"] -= sum(word in lexicon.BORROWED and word in function_words()["en"] for word in spelled)
    best = max(counts, key=lambda own: (counts[own], own == "en"))
    return best if counts[best] else ""


def _has_foreign_function_words(foreign: list[str], count: int) -> bool:
    return any(8 * sum(word in known for word in foreign) >= max(count, 1) for known in function_words().values())
