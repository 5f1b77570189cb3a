"""The segments that test an answer's claims, and the signals that come back from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor

from uqkernels.claims import questions, signals
from uqkernels.claims.claim import Claim
from uqkernels.claims.counts import Counts
from uqkernels.claims.gaze import SIGNALS, Gaze
from uqkernels.claims.json_values import JsonValues
from uqkernels.claims.mentions import Mention, is_english
from uqkernels.claims.questions import QuestionAndAnswer
from uqkernels.errors import UnsupportedError
from uqkernels.passes import planning
from uqkernels.passes.planning import PromptLayout
from uqkernels.passes.segments import Reading, Segment
from uqkernels.text import Aligned


class Template(Protocol):
    """Writes another question about the cached image in a model's tokens: see `hf/models/template.py`."""

    def ask(self, question: str) -> list[int]: ...

    def reply(self, text: str) -> list[int]: ...

    @property
    def yes_and_no(self) -> tuple[list[int], list[int], list[int]]: ...

    def question_in(self, after_image: Sequence[int]) -> str | None: ...


@dataclass(frozen=True)
class Subject:
    """An answer whose claims are to be tested. `cached` says that the cache holds its tokens after the prompt's."""

    prompt: PromptLayout
    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    aligned: Aligned
    mentions: Sequence[Mention]
    cached: bool
    tokenizer: Any = None  # with one, a field's signals leave out JSON's punctuation


def check_segment(prompt: PromptLayout, template: Template, question: str) -> Segment:
    """Asks a yes-or-no `question` about the cached image. It sees neither the user's question nor the answer."""
    lead, yes, no = template.yes_and_no
    return replace(
        planning.branch(prompt, prompt.image_end, template.ask(question) + lead, yes[:1]), candidates=[*yes, *no]
    )


def check_odds(template: Template, reading: Reading) -> Tensor:
    """The log-odds of yes over no."""
    count = len(template.yes_and_no[1])
    return reading.candidate_logprob[:count].logsumexp(0) - reading.candidate_logprob[count:].logsumexp(0)


def _asking(prompt: PromptLayout, template: Template, asked: QuestionAndAnswer) -> Segment:
    if isinstance(asked.answer, bool):
        return check_segment(prompt, template, asked.question)
    return planning.branch(prompt, prompt.image_end, template.ask(asked.question), template.reply(asked.answer))


def _odds_of(template: Template, asked: QuestionAndAnswer, reading: Reading) -> Tensor:
    """The log-odds of the expected answer: against the opposite for a yes or a no, and otherwise against all else."""
    if isinstance(asked.answer, bool):
        return check_odds(template, reading) * (1 if asked.answer else -1)
    logprob = reading.logprob.sum()
    return logprob - (-logprob.expm1()).clamp(min=1e-6).log()


class Probes:
    """Run `segments` in any pass that has `gaze.options`, and give their readings to `claims`.

    An object that is named again has the signals of its first mention: the later ones copy it from the text, and
    say nothing about the image.
    """

    def __init__(self, subject: Subject, template: Template | None, gaze: Gaze) -> None:
        self._subject, self._template, self._gaze, prompt = subject, template, gaze, subject.prompt
        first: dict[tuple[str, str], Mention] = {}
        self._source = [
            first.setdefault((own.kind, own.name), own) if own.kind in ("object", "word") else own
            for own in subject.mentions
        ]
        self._tokens = {own: subject.aligned.tokens(own.start, own.stop) for own in subject.mentions}
        self._distinct = list(dict.fromkeys(self._source))
        self._own_rows = self._read_own_rows() if prompt.image_end else []
        self._asked: list[tuple[Mention, QuestionAndAnswer]] = []
        self.asking: list[Segment] = []  # those of `segments` that put another question
        # A recurrent model would have to compute the whole prompt again for each question.
        if template is not None and prompt.image_end and not prompt.recurrent:
            self._asked = [(own, asked) for own in self._distinct for asked in self._questions(own, template)]
            self.asking = [_asking(prompt, template, asked) for _, asked in self._asked]
        fields = [own for own in subject.mentions if own.kind == "field" and subject.tokenizer is not None]
        self._values = JsonValues(subject.tokenizer, prompt, subject.token_ids, subject.aligned, fields)
        numbers = [own for own in subject.mentions if own.kind == "number" and subject.tokenizer is not None]
        self._counts = Counts(subject.tokenizer, prompt, subject.token_ids, subject.aligned, numbers, subject.cached)
        self.segments = [*self._own_rows, *self.asking, *self._values.segments, *self._counts.segments]

    def _read_own_rows(self) -> list[Segment]:
        """Of a name, the last token's row, which has read all of it. Of text that is read from the image, every row."""
        subject = self._subject
        spans = []
        for own in self._distinct:
            tokens = self._tokens[own]
            spans.append(range(tokens[-1 if own.kind in ("object", "word") else 0], tokens[-1] + 1))
        if subject.cached and not subject.prompt.recurrent:
            resumed = (planning.resume(subject.prompt, subject.token_ids, span) for span in spans)
            return [replace(own, mass_rows=[range(len(own))], state_rows=[len(own) - 1]) for own in resumed]
        if not spans:
            return []
        whole = planning.read(subject.prompt, subject.token_ids[: max(span.stop for span in spans)])
        rows = [range(len(whole.recomputed) + span.start, len(whole.recomputed) + span.stop) for span in spans]
        return [replace(whole, predicting=range(0), targets=(), mass_rows=rows, state_rows=[own[-1] for own in rows])]

    def _questions(self, mention: Mention, template: Template) -> list[QuestionAndAnswer]:
        subject = self._subject
        if mention.kind == "object":
            return [QuestionAndAnswer(questions.check(mention.name), True)]
        after_image = subject.prompt_ids[subject.prompt.image_end :]
        question = template.question_in(after_image) if mention.kind == "answer" else None
        if question is None or not is_english(question):
            return []
        return questions.reworded(question, subject.aligned.text[mention.start : mention.stop])

    def claims(
        self, readings: Sequence[Reading], values: signals.TokenValues, is_image: Tensor, prompt_states: Tensor | None
    ) -> list[Claim]:
        """The claims with their signals, and no doubt yet. `is_image` is [P], and `prompt_states` [P, hidden]."""
        found = {own: signals.from_tokens(values, self._tokens[own]) for own in self._distinct}
        heat = self._add_own_signals(found, readings[: len(self._own_rows)], is_image, prompt_states)
        asked_end = len(self._own_rows) + len(self._asked)
        self._add_asked_signals(found, readings[len(self._own_rows) : asked_end])
        values_end = asked_end + len(self._values.segments)
        of_values = self._values.signals(readings[asked_end:values_end], values.logprob)
        for own, more in (of_values | self._counts.signals(readings[values_end:])).items():
            found[own].update(more)
        if not all(math.isfinite(value) for own in found.values() for value in own.values()):
            raise UnsupportedError("the model gave NaN or infinity for a claim; float16 may have overflowed")
        text = self._subject.aligned.text
        return [
            Claim(
                text[own.start : own.stop], own.start, own.stop, math.nan, False, own.kind, own.name,
                dict(found[source]), self._tokens[own], heat.get(source, []),
            )
            for own, source in zip(self._subject.mentions, self._source, strict=True)
        ]  # fmt: skip

    def asked_signals(self, readings: Sequence[Reading]) -> list[dict[str, float]]:
        """Each distinct claim's `check` or `reask`, for a caller that ran only the segments in `asking`."""
        found: dict[Mention, dict[str, float]] = {own: {} for own in self._distinct}
        self._add_asked_signals(found, readings)
        return list(found.values())

    def _add_own_signals(
        self,
        found: dict[Mention, dict[str, float]],
        readings: Sequence[Reading],
        is_image: Tensor,
        prompt_states: Tensor | None,
    ) -> dict[Mention, list[float]]:
        """Adds the attention and the lens. Returns each claim's heat map."""
        if not readings:
            return {}
        columns = is_image.nonzero()[:, 0]
        mass = torch.cat([reading.mass[..., columns] for reading in readings])
        rows = mass.new_tensor([len(rows) for own in self._own_rows for rows in own.mass_rows])
        mass = mass / rows.view(-1, *[1] * (mass.dim() - 1))
        if prompt_states is None:
            measured, heat = self._gaze.measure_attention(mass)
        else:
            states = torch.cat([reading.states[:, 0] for reading in readings])
            measured, heat = self._gaze.measure(mass, states, prompt_states[columns])
        for own, values in zip(self._distinct, measured.tolist(), strict=True):
            found[own].update(zip(SIGNALS, values, strict=False))
        return dict(zip(self._distinct, heat.tolist(), strict=True))

    def _add_asked_signals(self, found: dict[Mention, dict[str, float]], readings: Sequence[Reading]) -> None:
        if not readings or self._template is None:
            return
        odds = [_odds_of(self._template, asked, own) for (_, asked), own in zip(self._asked, readings, strict=True)]
        by_claim: dict[Mention, list[float]] = {}
        for (own, _), value in zip(self._asked, torch.stack(odds).tolist(), strict=True):
            by_claim.setdefault(own, []).append(value)
        for own, values in by_claim.items():
            found[own].update({"check": fmean(values)} if own.kind == "object" else {"reask": -fmean(values)})
