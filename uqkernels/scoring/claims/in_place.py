"""What a word shows where it stands in the answer: its odds among its rivals, and its debt to the image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from uqkernels.engine import planning
from uqkernels.engine.segments import Reading, Segment
from uqkernels.scoring.claims import rivals
from uqkernels.scoring.claims.claim import Mention
from uqkernels.scoring.claims.subject import Subject
from uqkernels.text.alignment import Aligned

_RIVALLED = {"attribute": "rivals", "relation": "rivals", "number": "count_surprise"}  # each kind's signal


class _Choice(NamedTuple):
    """The answer's token number `token`, with the tokens that would say the same and those that would not."""

    token: int
    same: list[int]
    other: list[int]


def _choice(tokenizer: Any, ids: Sequence[int], aligned: Aligned, mention: Mention) -> _Choice | None:
    """Rivals count if they are one token, with the spacing and the letter case of the word itself."""
    word, index = aligned.text[mention.start : mention.stop], aligned.tokens(mention.start, mention.stop)[0]
    piece, spelled = (
        tokenizer.convert_ids_to_tokens(ids[index]),
        aligned.text[mention.start : aligned.offsets[index][1]],
    )
    if (
        (group := rivals.group_of(word)) is None
        or not piece.endswith(spelled)
        or (word.isdigit() and not mention.about)
    ):
        return None

    def tokens(words: list[str]) -> list[int]:
        cased = (own.upper() if word.isupper() else own.capitalize() if word.istitle() else own for own in words)
        pieces = [piece.removesuffix(spelled) + own for own in cased if own.isdigit() == word.isdigit()]
        known = zip(pieces, tokenizer.convert_tokens_to_ids(pieces), strict=True)
        return [
            id_ for own, id_ in known if id_ not in (None, ids[index]) and tokenizer.convert_ids_to_tokens(id_) == own
        ]

    same, other = map(tokens, group.sides(word.casefold(), mention.beside))
    return _Choice(index, [ids[index], *same], other) if other else None


def _with_choices(segment: Segment, ids: Sequence[int], tokens: range, choices: Sequence[_Choice]) -> Segment:
    """`segment`, whose last rows predict the answer's `tokens`."""
    return replace(
        segment,
        predicting=range(len(segment) - len(tokens), len(segment)),
        targets=ids[tokens.start : tokens.stop],
        candidates=[token for own in choices for token in (*own.same, *own.other)],
        candidate_rows=[own.token - tokens.start for own in choices for _ in (*own.same, *own.other)],
    )


def _after_the_prompt(subject: Subject, choices: list[_Choice], cached: bool) -> Segment:
    """The rows that predict each of the `choices`, which are in order."""
    prompt, ids, first, last = subject.prompt, subject.token_ids, choices[0].token, choices[-1].token
    if cached and first:
        segment = planning.resume(prompt, ids, range(first - 1, last))
    else:  # from the prompt's last row, which predicts the first token
        segment = prompt.segment(prompt.length - 1, prompt.length, ids[:last])
    return _with_choices(segment, ids, range(first, last + 1), choices)


class InPlace:
    """Run `segments` in any pass, and give their readings to `signals`.

    With `question`, the answer is read after those tokens in place of the user's own question, so that the signals do
    not depend on that. It is then also read with the image hidden, which gives each object its `sight`.
    """

    def __init__(self, subject: Subject, mentions: Sequence[Mention], question: Sequence[int] | None = None) -> None:
        ids, aligned, prompt = subject.token_ids, subject.aligned, subject.prompt
        rivalled = [own for own in mentions if own.kind in _RIVALLED and subject.tokenizer is not None]
        self._choices = {own: found for own in rivalled if (found := _choice(subject.tokenizer, ids, aligned, own))}
        self._named = {x: aligned.tokens(x.start, x.stop) for x in mentions if question and x.kind == "object"}
        choices = list(self._choices.values())
        if question is None:
            # With the answer in the cache, each word takes one row. Otherwise the answer is read once for them all.
            cached = subject.cached and not prompt.recurrent
            groups = [[one] for one in choices] if cached else [choices]
            self.segments = [_after_the_prompt(subject, group, cached) for group in groups if group]
            return
        tokens = range(1 + max([-1, *(own.token for own in choices), *(own[-1] for own in self._named.values())]))
        rows, end = [*question, *ids[: len(tokens) - 1]], prompt.image_end
        seen = _with_choices(prompt.segment(end, end, rows), ids, tokens, choices)
        unseen = _with_choices(prompt.segment(end, end, rows, subject.image_columns), ids, tokens, [])
        self.segments = [seen, unseen] if self._named else [seen] if choices else []

    def signals(self, readings: Sequence[Reading]) -> dict[Mention, dict[str, float]]:
        found = {}
        if self._choices:
            sizes = [len(side) for own in self._choices.values() for side in (own.same, own.other)]
            sides = torch.cat([reading.candidate_logprob for reading in readings]).cpu().split(sizes)
            for own, same, other in zip(self._choices, sides[::2], sides[1::2], strict=True):
                found[own] = {_RIVALLED[own.kind]: float(other.logsumexp(0) - same.logsumexp(0))}
        if self._named:
            gains = (readings[0].logprob - readings[1].logprob).tolist()
            found |= {own: {"sight": sum(gains[index] for index in tokens)} for own, tokens in self._named.items()}
        return found
