"""Image-caption matching: does the true pair score strictly above the false one?"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from uqkernels import tlc
from uqkernels.files.images import read_image

if TYPE_CHECKING:
    from uqkernels.hf.models.captioner import Captioner, MatchingHead
    from uqkernels.tlc.items import Progress


class Pair(NamedTuple):
    """An image and a caption. If `word` is set, TLC scores only that `occurrence` of the word in the caption."""

    image: Path
    caption: str
    word: str | None = None
    occurrence: int = 0


class Case(NamedTuple):
    """One test. `measures` maps a name, such as "accuracy", to a list of (true, false) pairs.

    The case is right by a measure when every true pair in that list scores higher than its false one.
    """

    kind: str | None
    measures: dict[str, list[tuple[Pair, Pair]]]


Scorer = Callable[[Image.Image, Sequence[Pair]], Sequence[float]]


def tlc_scorer(captioner: "Captioner", config: tlc.TLCConfig) -> Scorer:
    def score(image: Image.Image, pairs: Sequence[Pair]) -> list[float]:
        # Scored once, so that captions with the same tokens tie exactly.
        ids = [tuple(captioner.caption_ids(pair.caption)) for pair in pairs]
        distinct = sorted(set(ids), key=lambda one: (len(one), one))
        inputs = captioner.inputs([image])
        (scored,) = tlc.token_confidence(captioner.model, inputs, [distinct], config, tokenizer=captioner.processor)
        captions = map(dict(zip(distinct, scored, strict=True)).__getitem__, ids)
        return [
            one.confidence if pair.word is None else one.word(pair.word, config.span_reduction, pair.occurrence)
            for pair, one in zip(pairs, captions, strict=True)
        ]

    return score


def check_scorer(captioner: "Captioner") -> Scorer:
    """Asks whether the image shows each caption. The whole caption is asked about, even if a pair names a word."""
    from uqkernels.tlc.checking import check_captions, require_template  # it loads torch

    require_template(captioner.model, captioner.processor)
    return lambda image, pairs: check_captions(
        captioner.model, captioner.inputs([image]), [pair.caption for pair in pairs], captioner.processor
    )


def head_scorer(head: "MatchingHead") -> Scorer:
    return lambda image, pairs: head.score(image, [pair.caption for pair in pairs])


def by_image(cases: Sequence[Case]) -> dict[Path, list[Pair]]:
    groups: dict[Path, dict[Pair, None]] = defaultdict(dict)
    for case in cases:
        for pair in (pair for rivals in case.measures.values() for two in rivals for pair in two):
            groups[pair.image][pair] = None
    return {image: list(pairs) for image, pairs in groups.items()}


def score_pairs(
    cases: Sequence[Case], scorer: Scorer, blank: bool = False, progress: "Progress" = lambda items, _: items
) -> dict[Pair, float]:
    """Score every pair, reading each image once. `blank` shows a grey image instead, to measure the language prior."""
    grey = Image.new("RGB", (512, 512), "grey")
    groups = by_image(cases)
    if blank:  # one call for a caption, so that it ties with itself under another image
        shared = list({pair._replace(image=Path()): None for pairs in groups.values() for pair in pairs})
        scores: dict[Pair, float] = {}
        for start in progress(range(0, len(shared), 64), "Matching"):
            scores |= zip(shared[start : start + 64], scorer(grey, shared[start : start + 64]), strict=True)
        return {pair: scores[pair._replace(image=Path())] for pairs in groups.values() for pair in pairs}
    return {
        pair: score
        for image in progress(list(groups), "Matching")
        for pair, score in zip(groups[image], scorer(read_image(image), groups[image]), strict=True)
    }


def outcome(case: Case, scores: dict[Pair, float]) -> dict[str, bool]:
    return {name: all(scores[a] > scores[b] for a, b in rivals) for name, rivals in case.measures.items()}


def accuracy(cases: Sequence[Case], scores: dict[Pair, float]) -> dict[str, Any]:
    """Each measure in percent, over all cases and under `kinds`."""

    def summary(some: Sequence[Case]) -> dict[str, Any]:
        right = [outcome(case, scores) for case in some]
        return {"cases": len(some)} | {name: 100 * sum(one[name] for one in right) / len(some) for name in right[0]}

    kinds = sorted({case.kind for case in cases if case.kind})
    return summary(cases) | {"kinds": {kind: summary([c for c in cases if c.kind == kind]) for kind in kinds}}
