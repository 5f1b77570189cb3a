"""Measures of a set of captions: CHAIR (Rohrbach et al., 2018), the TLC paper's diversity measures, CIDEr and BLEU."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from uqkernels.evaluation._extra import require
from uqkernels.tlc.concepts import Concepts, words


class Tally(NamedTuple):
    """One caption's word count, the objects it names, and those that are not in the image. Repeats count."""

    words: int
    named: list[str]
    invented: list[str]


def _words(text: str) -> tuple[str, ...]:
    return tuple(word[0].lower() for word in words(text))


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def tally(caption: str, truth: Collection[str], concepts: Concepts, nouns_only: bool = False) -> Tally:
    named = [mention.concept for mention in concepts.find(caption, nouns_only)]
    return Tally(len(_words(caption)), named, [concept for concept in named if concept not in truth])


def chair(tallies: Sequence[Tally]) -> dict[str, float | None]:
    """The percent of captions (`chair_s`) and of mentions (`chair_i`, None if there are none) that are invented."""
    named = sum(len(one.named) for one in tallies)
    return {
        "chair_s": _percent(sum(bool(one.invented) for one in tallies), len(tallies)),
        "chair_i": _percent(sum(len(one.invented) for one in tallies), named),
        "words_per_caption": sum(one.words for one in tallies) / len(tallies),
        "objects_per_caption": named / len(tallies),
    }


def diversity(captions: Sequence[str], training: Iterable[str] | None = None) -> dict[str, float | None]:
    """How varied the whole set of captions is. All figures but `vocabulary` are in percent.

    `div_2` is distinct bigrams over words, `re_4` the share of four-grams that repeat an earlier one, and
    `novel` the share of captions that are not among the `training` captions.
    """
    split = [_words(caption) for caption in captions]
    ones, twos, fours = (Counter(one[i : i + n] for one in split for i in range(len(one) - n + 1)) for n in (1, 2, 4))
    seen = None if training is None else set(map(_words, training))
    return {
        "vocabulary": len(ones),
        "novel": None if seen is None else _percent(sum(one not in seen for one in split), len(split)),
        "div_2": _percent(len(twos), ones.total()),
        "re_4": _percent(fours.total() - len(fours), fours.total()),
    }


def _for_scorer(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[dict[int, list[str]]]:
    """The references and the captions as pycocoevalcap takes them. We split the words: its tokeniser needs Java."""
    sides = references, [[caption] for caption in captions]
    return [{index: [" ".join(_words(text)) for text in own] for index, own in enumerate(side)} for side in sides]


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """pycocoevalcap's CIDEr, times 100."""
    scorer = require("pycocoevalcap.cider.cider").Cider()
    return 100 * float(scorer.compute_score(*_for_scorer(captions, references))[0])


def bleu(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """pycocoevalcap's BLEU-1 to BLEU-4 over the whole set, times 100."""
    scores, _ = require("pycocoevalcap.bleu.bleu").Bleu(4).compute_score(*_for_scorer(captions, references), verbose=0)
    return {f"bleu_{length}": 100 * score for length, score in enumerate(scores, 1)}
