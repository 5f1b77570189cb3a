"""The search for one description: draft a sentence greedily, and draft it again while it names a doubted object.

The search calls no model. It is a generator that yields what it needs next, so that `describing.py` can answer
the requests of a whole batch together.

A new draft only ever takes a token that the model ranked highly. Banning the doubted word in its place is simpler,
but it forces the model into nonsense: without "hair", it writes "has short brown-black eyes".
"""

import math
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from uqkernels.text.alignment import Aligned, sentences
from uqkernels.tlc import spans
from uqkernels.tlc.confidence import algebraic, concept_spans
from uqkernels.tlc.config import TLCConfig, threshold_of
from uqkernels.tlc.results import Caption, Description, Reranking, Span, reduce_values, spread

# A sentence may be cut short where the model gave a full stop at least this log-probability.
_NATURAL_ENDING = math.log(0.05)


class Step(NamedTuple):
    """A token with its statistics from the raw logits, and the next likeliest tokens with their log-probabilities."""

    token: int
    logprob: float
    entropy: float
    logsumexp: float
    others: Sequence[tuple[int, float]] = ()


class NextToken(NamedTuple):
    """Asks for the greedy `Step` after `token_ids`."""

    token_ids: list[int]


class FindObjects(NamedTuple):
    """Asks for a `Span` for each object in the last sentence of `steps`, whose text is `aligned`."""

    steps: list[Step]
    aligned: Aligned


Request = NextToken | FindObjects


def _tokens(steps: Sequence[Step]) -> list[int]:
    return [step.token for step in steps]


class _Alternatives:
    """The ways in which one sentence could have gone otherwise, before it named a doubted object."""

    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends
        self._untried: dict[tuple[int, ...], list[Step]] = {}
        self._tried: set[tuple[int, ...]] = set()

    def _is_full_stop(self, token: int) -> bool:
        piece = self._tokenizer.decode([token])
        return not any(map(str.isalnum, piece)) and len(sentences(f"Word{piece} Word")) > 1

    def after(self, draft: list[Step], doubted: int) -> list[Step] | None:
        """How the next draft starts, given that the token `doubted` of `draft` starts its first doubted object.

        If the model could have ended the sentence before that object, the next draft ends at the last such place.
        Otherwise it is the likeliest opening that has not been tried, of all the drafts so far.
        """
        self._tried.update(tuple(_tokens(draft[: index + 1])) for index in range(len(draft)))
        forks = [
            [*draft[:index], Step(token, logprob, step.entropy, step.logsumexp)]
            for index, step in enumerate(draft[: doubted + 1])
            for token, logprob in step.others
            if token not in self._ends and (*_tokens(draft[:index]), token) not in self._tried
        ]
        self._untried.update((tuple(_tokens(fork)), fork) for fork in forks)
        endings = [
            fork
            for fork in forks
            if len(fork) > 1 and fork[-1].logprob >= _NATURAL_ENDING and self._is_full_stop(fork[-1].token)
        ]
        if endings:
            chosen = max(endings, key=len)
        else:
            chosen = max(self._untried.values(), key=lambda fork: sum(step.logprob for step in fork), default=[])
        return self._untried.pop(tuple(_tokens(chosen)), None)


class Search:
    """`run()` yields requests, is sent their replies, and returns the description."""

    def __init__(self, config: TLCConfig, tokenizer: Any, ends: Collection[int], max_new_tokens: int) -> None:
        self._config, self._tokenizer, self._ends, self._limit = config, tokenizer, ends, max_new_tokens
        self._threshold = threshold_of(config)
        self._accepted: list[Step] = []
        self._draft: list[Step] = []
        # The verdict on an object's first mention stands, so a rejected object cannot come back.
        self._first_confidence: dict[str, float] = {}

    def run(self) -> Generator[Request, Any, Description]:
        ranked = [(yield from self._sentence())]
        while ranked[-1].accepted and not self._is_over(self._accepted):
            ranked.append((yield from self._sentence()))
        ids = [token for result in ranked if result.caption for token in result.caption.token_ids]
        return Description(self._decode(ids)[0] if ids else None, ids, ranked[-1].accepted, ranked)

    def _is_over(self, steps: list[Step]) -> bool:
        return len(steps) == self._limit or (bool(steps) and steps[-1].token in self._ends)

    def _decode(self, ids: list[int]) -> tuple[str, spans.Offsets]:
        return spans.decode(self._tokenizer, ids[:-1] if ids[-1] in self._ends else ids)

    def _sentence(self) -> Generator[Request, Any, Reranking]:
        drafts: list[Caption] = []
        alternatives = _Alternatives(self._tokenizer, self._ends)
        while len(drafts) < self._config.drafts:
            length = yield from self._write()
            drafts.append(draft := (yield from self._judge(self._draft[:length])))
            doubted = [span for span in draft.spans if not span.confidence >= np.float32(self._threshold)]
            if not doubted:
                self._accepted, self._draft = self._accepted + self._draft[:length], self._draft[length:]
                return Reranking(draft, len(drafts) - 1, True, self._threshold, drafts)
            if (opening := alternatives.after(self._draft, doubted[0].start)) is None:
                break
            self._draft = opening
        keep = not self._accepted and not self._config.abstain  # as `caption` keeps the top beam
        return Reranking(drafts[0] if keep else None, 0, False, self._threshold, drafts)

    def _write(self) -> Generator[Request, Any, int]:
        """Go on until the draft holds a whole sentence, and return its length. The next one's start may follow it."""
        while True:
            own, steps = _tokens(self._draft), self._accepted + self._draft
            # Only the start of the next sentence shows that a full stop was one.
            if len(sentences(self._tokenizer.decode(own, skip_special_tokens=True))) > 1:
                text, offsets = self._decode(own)
                return spans.tokens_over(offsets, *sentences(text)[0]).stop
            if self._is_over(steps):
                return len(own)
            self._draft.append((yield NextToken(_tokens(steps))))

    def _judge(self, steps: list[Step]) -> Generator[Request, Any, Caption]:
        start, config, ids = len(self._accepted), self._config, _tokens(steps)
        text, offsets = self._decode(ids)
        if config.confidence == "doubt":
            found = yield FindObjects(self._accepted + steps, Aligned(text, [(0, 0)] * start + offsets))
            named: list[Span] = [replace(span, start=span.start - start, stop=span.stop - start) for span in found]
            values = spread(named, len(offsets))
        else:
            stats = torch.tensor([(step.logprob, step.entropy, step.logsumexp) for step in steps])
            values = algebraic(config, *stats.T)[: len(offsets)].tolist()
            named = [
                replace(span, confidence=self._first_confidence.setdefault(span.concept, span.confidence))
                for span in concept_spans(config, text, offsets, values)
            ]
        score = sum(step.logprob for step in steps)
        return Caption(ids, values, reduce_values(values, config.caption_reduce), score, text, offsets, named)
