"""The objects and numbers that an English sentence names, from a part-of-speech tagger (HanTa, with CLAWS5 tags)."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from uqkernels.claims import lexicon
from uqkernels.text import Range, words

_CLITIC = re.compile(r"(?:n['\u2019]t|['\u2019](?:s|re|ve|ll|d|m))$", re.IGNORECASE)
_LONGEST_WORD, _LONGEST_SENTENCE = 30, 100  # the tagger's time grows quickly with a word's length
_HISSING = ("ss", "sh", "ch", "x", "o")  # endings whose plural takes "es"
_NOUNS = ("NN0", "NN1", "NN2", "NP0")
_DETERMINERS = ("AT0", "DPS", "CRD")
# What may stand between "no" and a noun that it denies, as in "no other visible cars or people".
_WITHIN_DENIAL = (*_NOUNS, "AJ0", "AT0", "AV0", "DT0", "PRF", "VBB", "VBI", "VBZ", "VHI", "VVI")


class Word(NamedTuple):
    text: str
    start: int
    stop: int
    tag: str

    @property
    def folded(self) -> str:
        return self.text.casefold()


class Thing(NamedTuple):
    """A noun phrase without its determiners and adjectives: "tennis rackets" of "two red tennis rackets"."""

    start: int
    stop: int
    name: str  # in the singular and in lower case


@functools.cache
def _tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # By its full path: given a bare name, HanTa would unpickle a file of that name in the working folder.
    return HanoverTagger(str(resources.files("HanTa") / "morphmodel_en.pgz"))


def _is_known(word: str) -> bool:
    """Whether the tagger met this word in training."""
    return word.casefold() in _tagger().cache


def is_common(word: str) -> bool:
    """Whether English texts often have this word. The tagger also knows "le" and "der", from names and quotations."""
    return _is_known(word) and word.casefold() not in lexicon.BORROWED


def _pieces(text: str, sentence: Range) -> Iterator[Range]:
    """The words and punctuation of a sentence, with "cat's" as two pieces. Markdown's marks are left out."""
    at, end = sentence
    for start, stop in [*((a + at, b + at) for a, b in words(text[at:end])), (end, end)]:
        yield from ((mark.start(), mark.end()) for mark in re.compile(r"[^\s*_`#]").finditer(text, at, start))
        clitic = _CLITIC.search(text, start + 1, stop)
        cuts = [start, stop] if clitic is None else [start, clitic.start(), stop]
        yield from ((a, b) for a, b in itertools.pairwise(cuts) if a < b)
        at = stop


def tag(text: str, sentence: Range) -> list[Word]:
    pieces = list(_pieces(text, sentence))
    plain = [text[a:b].replace("\u2019", "'")[-_LONGEST_WORD:] for a, b in pieces]
    tags = [
        one
        for first in range(0, len(plain), _LONGEST_SENTENCE)
        for one in _tagger().tag_sent(plain[first : first + _LONGEST_SENTENCE], taglevel=0)
    ]
    found = [Word(word, *piece, own) for word, piece, own in zip(plain, pieces, tags, strict=True)]
    return [word._replace(tag=_corrected(found, index)) for index, word in enumerate(found)]


def _corrected(sentence: Sequence[Word], index: int) -> str:
    """Mends the tagger's usual mistakes in descriptions of photos."""
    word, before = sentence[index], sentence[max(index - 1, 0) : index]
    following = sentence[index + 1] if index + 1 < len(sentence) else None
    if not any(map(str.isalnum, word.text)):
        return "PUN"
    if word.text[0].isdigit():
        return "CRD"
    describes = following is not None and following.tag in (*_NOUNS, "AJ0")
    if word.folded in lexicon.ADJECTIVE_OR_OBJECT:  # "an orange cat", but "an orange" and "apples and oranges"
        counted = any(other.tag in (*_DETERMINERS, "AJ0") for other in before) or (before and before[0].tag in _NOUNS)
        listed = following is not None and following.tag in ("CJC", "PUN") and index + 2 < len(sentence)
        colours = listed and sentence[index + 2].folded in lexicon.COLOURS
        return "NN1" if counted and not describes and not colours else "AJ0"
    if word.tag in ("AJ0", "UNC") and word.text.isalpha() and not _is_known(word.text):  # "a giraffe and a deer"
        return "AJ0" if word.folded.endswith(lexicon.ADJECTIVE_ENDINGS) else "NN1"
    if word.tag in ("VVB", "VVI", "VVZ") and before and before[0].tag in ("AT0", "DPS"):  # "the sink"
        return "NN2" if word.tag == "VVZ" else "NN1"
    return word.tag


@functools.lru_cache(maxsize=4096)
def _singular(word: str) -> str:
    if word in lexicon.SINGULARS or not word.endswith(("s", "men", "ren", "eet", "eeth", "eese")):
        return lexicon.SINGULARS.get(word, word)
    if word.endswith(("us", "ss", "is")) or word in ("canvas", "gas", "lens"):
        return word
    # The tagger guesses at a word that it has not met, and makes "giraff" of "giraffes".
    lemma = _tagger().analyze(word, "NN2")[0].casefold()
    if _is_known(lemma) and not (word == lemma + "es" and _is_known(lemma + "e") and not lemma.endswith(_HISSING)):
        return lemma
    if word.endswith("ies") and not _is_known(word[:-1]) and word[:-1] not in lexicon.ENDING_IN_IE:
        return word[:-3] + "y"
    if word.endswith(tuple(ending + "es" for ending in _HISSING)):
        return word[:-2]
    return word[:-3] + "man" if word.endswith("men") else word.removesuffix("s")


def _name_of(word: Word) -> str:
    return word.folded if word.tag == "NN1" else _singular(word.folded)


def _noun_runs(sentence: Sequence[Word]) -> Iterator[range]:
    first = None
    for index, word in enumerate([*sentence, Word("", 0, 0, "PUN")]):
        if word.tag in _NOUNS and first is None:
            first = index
        elif word.tag not in _NOUNS and first is not None:
            yield range(first, index)
            first = None


def _is_denied(sentence: Sequence[Word], index: int) -> bool:
    for word in reversed(sentence[:index]):
        if word.folded in ("only", "just"):  # "not only a dog"
            break
        if word.folded in lexicon.DENIALS:
            return True
        if word.tag not in _WITHIN_DENIAL and word.folded not in ("or", "nor"):
            break
    return False


def things(sentence: Sequence[Word]) -> Iterator[Thing]:
    """The noun phrases that name something which a photo could show, but for those that the sentence denies."""
    for run in _noun_runs(sentence):
        own = [sentence[index] for index in run]
        article = next((word.folded for word in reversed(sentence[: run.start]) if word.tag != "AJ0"), "")
        if len(own) > 1 and own[-1].tag == "NN2" and article in ("a", "an"):  # "a bus parks" ends in a verb
            own.pop()
        before = [word.folded for word in sentence[max(run.start - 1, 0) : run.stop]]
        whole = " ".join([*before[-2:-1], _name_of(own[-1])]) in lexicon.CONCRETE_PAIRS
        while own and not whole and lexicon.is_abstract(_name_of(own[-1])):  # "kitchen scene" names a kitchen
            own.pop()
        while own[:-1] and (own[0].folded in lexicon.COLOURS or own[0].folded in lexicon.PLACES):
            own.pop(0)
        if (
            not own
            or own[-1].folded in lexicon.PART_OF_A_NAME - lexicon.ADJECTIVE_OR_OBJECT
            or _is_denied(sentence, run.start)
        ):
            continue
        if run.start and own[0] is sentence[run.start] and sentence[run.start - 1].folded in lexicon.PART_OF_A_NAME:
            own.insert(0, sentence[run.start - 1])
        name = " ".join([*(word.folded for word in own[:-1]), _name_of(own[-1])])
        yield Thing(own[0].start, own[-1].stop, name)


def number_words(sentence: Sequence[Word]) -> Iterator[Range]:
    """Numbers that are spelled out. "One" is left out, since it is more often a pronoun than a count."""
    for word in sentence:
        if word.tag == "CRD" and word.text[0].isalpha() and word.folded != "one":
            yield word.start, word.stop
