"""An English sentence's words with their parts of speech, from the HanTa tagger. The tags are those of CLAWS5."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from uqkernels.scoring.claims import lexicon
from uqkernels.text.alignment import Range, words

_CLITIC = re.compile(r"(?:n['\u2019]t|['\u2019](?:s|re|ve|ll|d|m))$", re.IGNORECASE)
_COLOURED = re.compile(r"(\w+)-colou?red")
_LONGEST_WORD, _LONGEST_SENTENCE = 30, 100  # the tagger's time grows quickly with a word's length
_HISSING = ("ss", "sh", "ch", "x", "o")  # endings whose plural takes "es"
NOUNS = ("NN0", "NN1", "NN2", "NP0")
_DETERMINERS = ("AT0", "DPS", "CRD")
FINITE = ("VBB", "VBD", "VBZ", "VDB", "VDD", "VDZ", "VHB", "VHD", "VHZ", "VM0", "VVB", "VVD", "VVZ")
_SMALL_IN_A_TITLE = ("'s", "a", "an", "and", "at", "by", "for", "in", "of", "on", "or", "the", "to", "with")
_ALWAYS = {"cannot": "XX0", "no": "AT0", "upside": "AV0", "atop": "PRP", "beside": "PRP", "underneath": "PRP"}


class Word(NamedTuple):
    text: str
    start: int
    stop: int
    tag: str

    @property
    def folded(self) -> str:
        return self.text.casefold()


@functools.cache
def _tagger() -> Any:
    from HanTa.HanoverTagger import HanoverTagger

    # By its full path: given a bare name, HanTa would unpickle a file of that name in the working folder.
    return HanoverTagger(str(resources.files("HanTa") / "morphmodel_en.pgz"))


def is_known(word: str) -> bool:
    """Whether the tagger met this word in training."""
    return word.casefold() in _tagger().cache


def is_common(word: str) -> bool:
    """Whether English texts often have this word. The tagger also knows "le" and "der", from names and quotations."""
    return is_known(word) and word.casefold() not in lexicon.BORROWED


def _pieces(text: str, sentence: Range) -> Iterator[Range]:
    """The words and punctuation of a sentence, with "cat's" as two pieces. Markdown's marks are left out."""
    at, end = sentence
    for start, stop in [*((a + at, b + at) for a, b in words(text[at:end])), (end, end)]:
        yield from ((mark.start(), mark.end()) for mark in re.compile(r"[^\s*_`#]").finditer(text, at, start))
        if (colour := _COLOURED.fullmatch(text, start, stop)) and colour[1].casefold() in lexicon.COLOURS:
            yield colour.span(1)
            at = stop
            continue
        clitic = _CLITIC.search(text, start + 1, stop)
        cuts = [start, stop] if clitic is None else [start, clitic.start(), stop]
        yield from ((a, b) for a, b in itertools.pairwise(cuts) if a < b)
        at = stop


def tag(text: str, sentence: Range) -> list[Word]:
    return [word for part in tag_in_parts(text, sentence) for word in part]


def tag_in_parts(text: str, sentence: Range) -> Iterator[list[Word]]:
    """A sentence that runs on is cut into parts, since the rules' time grows with the square of its length."""
    every = list(_pieces(text, sentence))
    for first in range(0, len(every), _LONGEST_SENTENCE):
        pieces = every[first : first + _LONGEST_SENTENCE]
        plain = [text[a:b].replace("\u2019", "'")[-_LONGEST_WORD:] for a, b in pieces]
        if all(word in _SMALL_IN_A_TITLE for word in plain if word.islower()):  # such capitals name nobody
            plain = [word.lower() for word in plain]
        tags = _tagger().tag_sent(plain, taglevel=0)
        found = [Word(word, *piece, own) for word, piece, own in zip(plain, pieces, tags, strict=True)]
        for correct in (_corrected, _verb_or_noun):
            for index, word in enumerate(found):
                found[index] = word._replace(tag=correct(found, index))
        yield found


def _corrected(sentence: Sequence[Word], index: int) -> str:
    """Mends the tagger's usual mistakes in descriptions of photos."""
    word, before = sentence[index], sentence[max(index - 1, 0) : index]
    following = sentence[index + 1] if index + 1 < len(sentence) else None
    if not any(map(str.isalnum, word.text)):
        return "PUN"
    if word.text[0].isdigit():
        return "CRD"
    if word.tag == "CRD" and word.folded.partition("-")[0] not in lexicon.NUMBERS:  # "jumbo"
        return "AJ0"
    if word.folded in _ALWAYS:
        return _ALWAYS[word.folded]
    if word.folded == "next" and following is not None and following.folded == "to":
        return "PRP"
    describes = following is not None and following.tag in (*NOUNS, "AJ0")
    if word.folded == "one" and describes and not (before and before[0].folded == "no"):
        return "CRD"
    if word.folded in lexicon.ADJECTIVE_OR_OBJECT:  # "an orange cat", but "an orange" and "apples and oranges"
        counted = any(other.tag in (*_DETERMINERS, "AJ0") for other in before) or (before and before[0].tag in NOUNS)
        listed = following is not None and following.tag in ("CJC", "PUN") and index + 2 < len(sentence)
        colours = listed and sentence[index + 2].folded in lexicon.COLOURS
        return "NN1" if counted and not describes and not colours else "AJ0"
    if word.folded in lexicon.COLOURS:
        return "AJ0"
    if word.tag in ("AJ0", "UNC") and word.text.isalpha() and not is_known(word.text):  # "a giraffe and a deer"
        noun = "NP0" if word.text.istitle() else "NN1"
        return "AJ0" if word.folded.endswith(lexicon.ADJECTIVE_ENDINGS) else noun
    if word.tag in ("VVB", "VVI", "VVZ") and before and before[0].tag in ("AT0", "DPS"):  # "the sink"
        return "NN2" if word.tag == "VVZ" else "NN1"
    return word.tag


def _verb_or_noun(sentence: Sequence[Word], index: int) -> str:
    """Captions often lack a verb, and the tagger often gets wrong which of two words is theirs."""
    word, before, after = sentence[index], sentence[:index], sentence[index + 1 : index + 2]
    if not before:
        return word.tag
    last, next_tag = before[-1], after[0].tag if after else "PUN"
    has_verb = any(other.tag in FINITE for other in sentence if other is not word)
    if word.tag in ("VVB", "VVI") and next_tag in ("PUN", "CJC") and last.tag in ("CJC", "PUN"):  # "a toilet and sink"
        listed = len(before) > 1 and before[-2].tag in (*NOUNS, "PUN")
        return "NN1" if listed and not any(other.tag in ("VVB", "VVI") for other in before) else word.tag
    if f"{last.folded} {word.folded}" in lexicon.CONCRETE_PAIRS:
        return "NN1"
    if word.tag not in NOUNS or last.tag not in NOUNS:
        return word.tag
    if word.folded.endswith("ing") and word.folded not in lexicon.PART_OF_A_NAME | lexicon.THINGS_IN_ING:
        return "VVG" if next_tag not in FINITE and _can_be(word.folded, "VVG") else word.tag  # "a girl eating pizza"
    if last.folded == "people" and word.folded in lexicon.VERB_OR_NOUN:
        return "VVB"
    opening = next((own.folded for own in reversed(before) if own.tag not in (*NOUNS, "AJ0")), "")
    if word.tag == "NN2":  # "a bus parks"
        return "VVZ" if opening in ("a", "an", "one") and next_tag not in (*NOUNS, *FINITE) else word.tag
    if has_verb or next_tag not in ("PRP", "AVP", "AV0", "AT0", "DPS", "PUN"):
        return word.tag
    subjects = all(own.tag not in ("PRP", "VVG") for own in before) and any(own.folded == "and" for own in before)
    is_plural = last.tag == "NN2" or last.folded in ("cattle", "deer", "sheep") or (subjects and next_tag != "PUN")
    return "VVB" if is_plural and word.folded in lexicon.VERB_OR_NOUN else word.tag


def _can_be(word: str, wanted: str) -> bool:
    return any(own == wanted for own, _ in _tagger().tag_word(word))


def is_activity(word: Word) -> bool:
    """Whether a noun is one such as "surfing"."""
    return word.folded.endswith("ing") and word.folded not in lexicon.THINGS_IN_ING and _can_be(word.folded, "VVG")


def is_name(sentence: Sequence[Word], index: int) -> bool:
    """Whether a word is part of a proper name. Where any word would have a capital, the tagger decides."""
    word = sentence[index]
    if not word.text.istitle() or word.folded in lexicon.NO_NAMES:
        return False
    opens = all(own.tag == "PUN" for own in sentence[:index]) or sentence[index - 1].text in (":", "-")
    return word.tag == "NP0" or not opens


@functools.lru_cache(maxsize=4096)
def _singular(word: str) -> str:
    if word in lexicon.SINGULARS or not word.endswith(("s", "men", "ren", "eet", "eeth", "eese")):
        return lexicon.SINGULARS.get(word, word)
    if word.endswith(("us", "ss", "is")) or word in ("canvas", "gas", "lens"):
        return word
    # The tagger guesses at a word that it has not met, and makes "giraff" of "giraffes".
    lemma = _tagger().analyze(word, "NN2")[0].casefold()
    if is_known(lemma) and not (word == lemma + "es" and is_known(lemma + "e") and not lemma.endswith(_HISSING)):
        return lemma
    if word.endswith("ies") and not is_known(word[:-1]) and word[:-1] not in lexicon.ENDING_IN_IE:
        return word[:-3] + "y"
    if word.endswith(tuple(ending + "es" for ending in _HISSING)):
        return word[:-2]
    return word[:-3] + "man" if word.endswith("men") else word.removesuffix("s")


def name_of(word: Word) -> str:
    """A noun in the singular and in lower case."""
    return word.folded if word.tag == "NN1" else _singular(word.folded)
