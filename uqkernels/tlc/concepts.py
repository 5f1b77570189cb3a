"""A list of objects to look for, and how to find their mentions in a caption."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from uqkernels.errors import InputError
from uqkernels.files.decoding import read_text
from uqkernels.scoring.claims import english, lexicon
from uqkernels.scoring.claims.mentions import is_english
from uqkernels.text.alignment import sentences

_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack,
umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple,
sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table,
toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book,
clock, vase, scissors, teddy bear, hair drier, toothbrush"""

_WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f])+")
_JOINER = re.compile(r"\s*[-\u2010\u2011]?\s*")  # what may stand between the words of a phrase
# By ending, so that "policeman" and "pocketknife" follow too.
_IRREGULAR = {
    "man": "men", "person": "people", "child": "children", "mouse": "mice", "goose": "geese",
    "foot": "feet", "tooth": "teeth", "ife": "ives", "lf": "lves", "af": "aves", "rf": "rves",
    "ief": "ieves", "cactus": "cacti", "o": "oes",
}  # fmt: skip

# The tagger takes the last word of "a toilet and sink" for a verb. So a verb counts only after a noun, a pronoun,
# "to", a modal verb or an adverb.
_BEFORE_A_VERB = ("NN", "NP", "PN", "TO", "VM", "AV")

_Phrase = tuple[str, ...]


def words(text: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(text))


def _fold(word: str) -> str:
    return unicodedata.normalize("NFKC", word.casefold())


def _plurals(word: str) -> list[str]:
    if re.search(r"(s|x|z|ch|sh)$", word):
        regular = word + "es"
    else:
        regular = word[:-1] + "ies" if re.search(r"[^aeiou]y$", word) else word + "s"
    irregular = [word.removesuffix(end) + plural for end, plural in _IRREGULAR.items() if word.endswith(end)]
    return [regular, *irregular, *(["oxen"] if word == "ox" else [])]


def _pairs(firsts: str, seconds: str) -> set[_Phrase]:
    return {(a, form) for a in firsts.split() for b in seconds.split() for form in (b, *_plurals(b))}


# Compounds in which one word names nothing on its own, as CHAIR has them (Rohrbach et al., 2018).
_FIRST_IS_MUTE = (
    _pairs("baby adult", "animal bear bird cat cow cub dog elephant giraffe horse sheep zebra")
    | _pairs("passenger", "jet train")
    | _pairs("train", "track")
)
_SECOND_IS_MUTE = _pairs("hot", "dog") | _pairs("teddy", "bear") | _pairs("toilet", "seat")


class ConceptMention(NamedTuple):
    """`text[start:end]` names `concept`."""

    concept: str
    start: int
    end: int


class Concepts:
    """Concepts by name, each with its synonyms: `Concepts({"dog": ["puppy"]})` or `Concepts(["dog"])`.

    Matching is by whole words, in any letter case, singular or plural, the longest phrase first.
    """

    def __init__(self, concepts: Mapping[str, Iterable[str]] | Iterable[str]) -> None:
        if isinstance(concepts, str):
            raise InputError("Concepts takes a list of words; Concepts.load reads a file")
        table = concepts if isinstance(concepts, Mapping) else dict.fromkeys(concepts, ())
        self.names = tuple(table)
        if not self.names:
            raise InputError("the list of concepts is empty")
        listed: dict[_Phrase, str] = {}
        for name, synonyms in table.items():
            for term in (name, *([synonyms] if isinstance(synonyms, str) else synonyms)):
                phrase = tuple(_fold(word[0]) for word in words(term))
                if not phrase:
                    raise InputError(f"the concept term {term!r} has no letter or digit")
                if listed.setdefault(phrase, name) != name:
                    raise InputError(f"{term!r} is listed for both {listed[phrase]!r} and {name!r}")
        plurals = {(*p[:-1], form): name for p, name in listed.items() for form in _plurals(p[-1])}
        self._concept = plurals | listed  # a listed "glasses" is not the plural of a listed "glass"
        self._longest = max(map(len, listed))

    @classmethod
    def coco(cls) -> "Concepts":
        """The names of COCO's 80 categories, without synonyms."""
        return cls([name.strip() for name in _COCO.split(",")])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Concepts":
        """Read one concept a line: its name, then its synonyms, between commas, semicolons or tabs."""
        lines = read_text(Path(path)).splitlines()
        table: dict[str, list[str]] = {}
        for line in lines:
            if line.lstrip().startswith(("{", "[")):
                raise InputError(f"{path} looks like JSON; give one concept a line, with commas between synonyms")
            cells = re.split(r"[,;\t|]", line.partition("#")[0])
            if terms := [" ".join(cell.replace('"', "").lower().split()) for cell in cells if words(cell)]:
                table.setdefault(terms[0], []).extend(terms[1:])
        try:
            return cls(table)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return f"Concepts({len(self.names)} names)"

    def named(self, term: str) -> str | None:
        """The concept that the whole of `term` stands for."""
        return self._concept.get(tuple(_fold(word[0]) for word in words(term)))

    def find(self, text: str, nouns_only: bool = False) -> list[ConceptMention]:
        """Every mention in `text`, in order. They do not overlap.

        By default this is CHAIR's rule. `nouns_only` leaves out a word that an English text uses as no noun.
        """
        found = words(text)
        folded = [_fold(word[0]) for word in found]

        def phrase(first: int, stop: int) -> _Phrase:
            inside = first >= 0 and stop <= len(found)
            joined = inside and all(
                _JOINER.fullmatch(text, found[i].end(), found[i + 1].start()) for i in range(first, stop - 1)
            )
            return tuple(folded[first:stop]) if joined else ()

        mentions, at = [], 0
        while at < len(found):
            size = next((n for n in range(self._longest, 0, -1) if phrase(at, at + n) in self._concept), 0)
            mute = size == 1 and (phrase(at, at + 2) in _FIRST_IS_MUTE or phrase(at - 1, at + 1) in _SECOND_IS_MUTE)
            if size and not mute:
                concept = self._concept[phrase(at, at + size)]
                mentions.append(ConceptMention(concept, found[at].start(), found[at + size - 1].end()))
            at += size or 1
        if any(mention.concept == "toilet" for mention in mentions):  # then "the seat" is the toilet's
            mentions = [
                m for m in mentions if m.concept != "chair" or not _fold(text[m.start : m.end]).startswith("seat")
            ]
        return _as_nouns(text, mentions) if nouns_only and mentions else mentions


def _as_nouns(text: str, mentions: list[ConceptMention]) -> list[ConceptMention]:
    """Leaves out a noun that serves as an adjective or a verb here.

    A phrase such as "hot dog" always stays. So does a word such as "red", which is never a noun: whoever listed it
    wants it as it is.
    """
    if not is_english(text):
        return mentions
    others = {
        (word.start, word.stop)
        for start, stop in sentences(text)
        if any(start <= mention.start < stop for mention in mentions)
        for before, word in itertools.pairwise([english.Word("", 0, 0, "PUN"), *english.tag(text, (start, stop))])
        if word.tag.startswith("AJ") or (word.tag.startswith("VV") and before.tag.startswith(_BEFORE_A_VERB))
    }
    return [m for m in mentions if (m.start, m.end) not in others or not _can_be_a_noun(text[m.start : m.end])]


def _can_be_a_noun(word: str) -> bool:
    if word.lower() in lexicon.COLOURS:  # the tagger would accept "the red is"
        return word.lower() in lexicon.ADJECTIVE_OR_OBJECT
    phrase = f"the {word.lower()} is"
    return english.tag(phrase, (0, len(phrase)))[1].tag.startswith("NN")
