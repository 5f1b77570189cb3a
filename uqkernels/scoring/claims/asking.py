"""Putting other questions about a cached image. Nothing is sampled: the expected answer's odds are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from uqkernels.engine import planning
from uqkernels.engine.planning import PromptLayout
from uqkernels.engine.segments import Reading, Segment
from uqkernels.scoring.claims.claim import Mention
from uqkernels.scoring.claims.questions import Among, QuestionAndAnswer

_AGAINST = ("reask", "asked")  # the signals that are odds against the expected answer, where the others are odds for it


class Template(Protocol):
    """Writes another question about the cached image in a model's tokens: see `hf/models/template.py`."""

    def ask(self, question: str) -> list[int]: ...

    def reply(self, text: str) -> list[int]: ...

    def opening(self, word: str) -> tuple[tuple[int, ...], int]: ...

    @property
    def yes_and_no(self) -> tuple[list[int], list[int], list[int]]: ...


def check_segment(prompt: PromptLayout, template: Template, question: str) -> Segment:
    """Asks a yes-or-no `question` about the cached image. It sees neither the user's question nor the answer."""
    lead, yes, no = template.yes_and_no
    return replace(
        planning.branch(prompt, prompt.image_end, template.ask(question) + lead, yes[:1]), candidates=[*yes, *no]
    )


def check_odds(template: Template, reading: Reading) -> Tensor:
    """The log-odds of yes over no."""
    return _odds(reading, len(template.yes_and_no[1]))


def _odds(reading: Reading, count: int) -> Tensor:
    """Of the first `count` candidates over the rest."""
    return reading.candidate_logprob[:count].logsumexp(0) - reading.candidate_logprob[count:].logsumexp(0)


def _first_tokens(template: Template, among: Among) -> tuple[list[int], list[int], list[int]]:
    """The white space that a reply opens with, then the tokens that start each side's words and not the other's.

    A tokenizer may put a token of its own before a digit. A count is asked for in digits, so theirs is the opening.
    """
    lead = template.opening(next((word for word in among.other if word.isdigit()), among.other[0]))[0]
    same, other = (
        {own[1] for word in side for x in (word, word.capitalize()) if (own := template.opening(x))[0] == lead}
        for side in among
    )
    return list(lead), sorted(same), sorted(other - same)


class Asking:
    """Run `segments` in any pass, and give their readings to `signals`. Equal questions are asked once.

    `asked` has each mention's questions, each with the name of the signal that it goes into.
    """

    def __init__(
        self,
        prompt: PromptLayout,
        template: Template | None,
        asked: Mapping[Mention, Sequence[tuple[str, QuestionAndAnswer]]],
    ) -> None:
        self._asked, self.segments = asked, list[Segment]()
        self._sizes: dict[str, tuple[int, int | None]] = {}  # each question's segments, and the candidates for it
        for own in (own for questions in asked.values() for _, own in questions):
            if template is not None and repr(own) not in self._sizes:
                segments, agreeing = self._plan(prompt, template, own)
                self._sizes[repr(own)] = len(segments), agreeing
                self.segments += segments

    @staticmethod
    def _plan(prompt: PromptLayout, template: Template, asked: QuestionAndAnswer) -> tuple[list[Segment], int | None]:
        question, answer = template.ask(asked.question), asked.answer
        if isinstance(answer, bool | Among):
            lead, same, other = _first_tokens(template, answer) if isinstance(answer, Among) else template.yes_and_no
            same, other = (other, same) if answer is False else (same, other)
            if not same or not other:
                return [], None
            segment = planning.branch(prompt, prompt.image_end, question + lead, same[:1])
            return [replace(segment, candidates=[*same, *other])], len(same)
        spellings = [answer] if isinstance(answer, str) else answer
        return [planning.branch(prompt, prompt.image_end, question, template.reply(x)) for x in spellings], None

    def signals(self, readings: Sequence[Reading]) -> dict[Mention, dict[str, float]]:
        """A signal is the mean over its questions."""
        waiting, odds = iter(readings), {}
        for key, (count, agreeing) in self._sizes.items():
            if own := list(islice(waiting, count)):
                odds[key] = _against_all_else(own) if agreeing is None else _odds(own[0], agreeing)
        values = dict(zip(odds, torch.stack(list(odds.values())).tolist(), strict=True)) if odds else {}
        found = {}
        for mention, questions in self._asked.items():
            by_signal: dict[str, list[float]] = {}
            for signal, asked in questions:
                if repr(asked) in values:
                    by_signal.setdefault(signal, []).append(values[repr(asked)] * (-1 if signal in _AGAINST else 1))
            found[mention] = {signal: fmean(own) for signal, own in by_signal.items()}
        return found


def _against_all_else(spellings: Sequence[Reading]) -> Tensor:
    logprob = torch.stack([own.logprob.sum() for own in spellings]).logsumexp(0)
    return logprob - (-logprob.expm1()).clamp(min=1e-6).log()
