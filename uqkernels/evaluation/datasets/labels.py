"""Decides whether an answer is right by comparing its text with the accepted answers."""

from uqkernels.evaluation.datasets.items import Item
from uqkernels.wording import chosen, normalise

MATCHES = ("exact", "anls", "contains")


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
