"""What `token_confidence`, `caption` and `describe` return: frozen dataclasses of Python numbers and lists."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uqkernels.errors import InputError
from uqkernels.tlc.spans import Offsets, tokens_over


def reduce_values(values: Sequence[float], reduce: str) -> float:
    """In float32, as `ops.beam_rerank` does. NaN for no values."""
    if reduce not in ("min", "mean"):
        raise InputError(f"reduce must be 'min' or 'mean', not {reduce!r}")
    return float(getattr(np.asarray(values, np.float32), reduce)()) if values else math.nan


@dataclass(frozen=True)
class Span:
    """Tokens `start` to `stop` spell `text`, which names `concept`."""

    concept: str
    text: str
    start: int
    stop: int
    confidence: float


def spread(spans: Sequence[Span], length: int) -> list[float]:
    """A value for each of `length` tokens: the confidence of the span that it is in, and otherwise 1."""
    return [min((s.confidence for s in spans if s.start <= at < s.stop), default=1.0) for at in range(length)]


@dataclass(frozen=True)
class Caption:
    """A caption, or one sentence of a description, with its confidences.

    Attributes:
        token_ids: as given or generated, with the end token if there is one.
        token_confidence: one value for each token before the end token.
        confidence: those reduced over the caption; NaN for an empty one.
        score: a beam's score in the search, or a given caption's summed log-probability.
        text, offsets, spans: the text, each token's characters in it, and the concepts that it names.
            None and empty where the call had no tokenizer.
    """

    token_ids: list[int]
    token_confidence: list[float]
    confidence: float
    score: float
    text: str | None
    offsets: Offsets
    spans: list[Span]

    def over(self, start: int, end: int, reduce: str = "min") -> float:
        """The confidence of the tokens that spell `text[start:end]`."""
        tokens = tokens_over(self.offsets, start, end)
        if not tokens:
            raise InputError(f"characters {start} to {end} are not in {self._text()!r}")
        return reduce_values(self.token_confidence[tokens.start : tokens.stop], reduce)

    def word(self, word: str, reduce: str = "min", occurrence: int = 0) -> float:
        """The confidence of a word or phrase, in any letter case; by default where it first stands."""
        found = list(re.finditer(rf"(?<![^\W_]){re.escape(word.strip())}(?![^\W_])", self._text(), re.IGNORECASE))
        if occurrence >= len(found):
            raise InputError(f"{word!r} occurs {len(found)} times in {self.text!r}")
        return self.over(*found[occurrence].span(), reduce)

    def _text(self) -> str:
        if self.text is None:
            raise InputError("words need the caption's text: pass tokenizer= to token_confidence")
        return self.text


@dataclass(frozen=True)
class Reranking:
    """The candidates for one caption or sentence, and which was chosen.

    Attributes:
        caption: the chosen beam; None if none passed and the config abstains.
        index: its place in `beams`; 0 if none passed.
        accepted: whether any beam passed.
        beams: all of them, in the search's order. For a sentence they are its drafts, up to the one that passed.
    """

    caption: Caption | None
    index: int
    accepted: bool
    threshold: float
    beams: list[Caption]

    @property
    def rejected(self) -> list[list[Span]]:
        """For each beam ahead of the chosen one (all, if none passed), the spans below the threshold."""
        limit = float(np.float32(self.threshold))
        return [
            # The kernel may round a mean the other way, and then the lowest span is the cause.
            [span for span in beam.spans if not span.confidence >= limit]
            or [min(beam.spans, key=lambda span: span.confidence)]
            for beam in (self.beams[: self.index] if self.accepted else self.beams)
        ]


@dataclass(frozen=True)
class Description:
    """A long answer that was re-ranked sentence by sentence.

    Attributes:
        text: None if no draft of the first sentence passed and the config abstains.
        token_ids: with the end token if there is one.
        accepted: False if the description stops early, because no draft of a sentence passed.
        sentences: the drafts of each sentence. Each draft counts its tokens and characters from its own start.
    """

    text: str | None
    token_ids: list[int]
    accepted: bool
    sentences: list[Reranking]
