"""The answers of some requests as they are written: drawing their tokens, sending their text, and scoring them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.engine.loop import Processor
from uqkernels.hf.models.loading import LoadedModel, end_tokens
from uqkernels.scoring.fields.constraint import JsonConstraint
from uqkernels.serving.logprobs import Speller, likeliest
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.scoring import MakeTrace, Scoring, Unscored
from uqkernels.serving.uncertainty import Uncertainty
from uqkernels.serving.worker import Generation

# `generate` only runs the model. Each `Choice` draws its own tokens and decides when to stop.
OPTIONS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "stop_strings": None,
    "disable_compile": True,
}


class Delta(NamedTuple):
    """A choice's new text."""

    choice: int
    text: str
    logprobs: list[dict[str, Any]]


class Finish(NamedTuple):
    """A choice's last event."""

    choice: int
    reason: str
    uncertainty: Uncertainty | None


@dataclass
class Served:
    """The model, and what all its requests share."""

    loaded: LoadedModel
    scoring: Scoring
    metrics: Metrics
    speller: Speller = field(init=False)

    def __post_init__(self) -> None:
        self.speller = Speller(self.loaded.tokenizer, end_tokens(self.loaded.model))


class Answering:
    """A `Chooser` with a row for each choice of `jobs` that has not been delivered.

    A choice that already has tokens, from a run that failed, gets those again. With `unscorable`, that error takes the
    place of each score.
    """

    def __init__(self, served: Served, jobs: Sequence[Generation], unscorable: Exception | None = None) -> None:
        self.rows = [(job, choice) for job in jobs for choice in job.choices if not choice.delivered]
        self.steps = 0  # the tokens that each row has accepted
        self.ended: list[int] = []  # the rows that are done generating
        self._served, self._unscorable, self._ends = served, unscorable, end_tokens(served.loaded.model)
        self._started = time.perf_counter()
        asked = [choice.sampling.top_logprobs for _, choice in self.rows]
        self._top = max((top for top in asked if top is not None), default=None)

    @property
    def longest(self) -> int:
        return max(choice.sampling.max_tokens for _, choice in self.rows)

    def constraints(self) -> list[Processor]:
        shapes, loaded = [job.shape for job, _ in self.rows], self._served.loaded
        return [JsonConstraint(loaded.model, loaded.tokenizer, shapes)] if any(shapes) else []

    def choose(self, ids: Tensor, logits: Tensor, scores: Tensor) -> Sequence[Tensor]:
        tokens = scores.argmax(-1)
        for row, (_, choice) in enumerate(self.rows):
            if self.steps < len(choice.ids):
                tokens[row] = choice.ids[self.steps]
            elif choice.finish_reason is None:
                tokens[row] = choice.draw(scores[row])
        return (tokens,) if self._top is None else (tokens, *likeliest(logits, tokens, self._top))

    def accept(self, *chosen: Tensor) -> list[bool | None]:
        """Sends each row's new text."""
        metrics, tokenizer = self._served.metrics, self._served.loaded.tokenizer
        if self.steps == 0:
            metrics.seconds.labels("prefill").observe(time.perf_counter() - self._started)
            self._started = time.perf_counter()
        self.steps += 1
        for (job, choice), token, *found in zip(self.rows, *(x.tolist() for x in chosen), strict=True):
            if not job.cancelled and choice.finish_reason is None and self.steps > len(choice.ids):
                text, top = choice.add(token, token in self._ends, tokenizer), choice.sampling.top_logprobs
                logprobs = []
                if top is not None and token not in self._ends:
                    others = list(zip(*found[1:], strict=True))[:top]
                    logprobs.append(self._served.speller.entry(choice.ids, found[0], others, choice.sampling.keep))
                metrics.tokens.inc()
                if choice.finish_reason is not None:
                    metrics.seconds.labels("decode").observe(time.perf_counter() - self._started)
                if text or logprobs:
                    job.mailbox.send(Delta(choice.index, text, logprobs))
        done = [job.cancelled or (c.finish_reason is not None and self.steps >= len(c.ids)) for job, c in self.rows]
        self.ended = [row for row, is_done in enumerate(done) if is_done]
        return [choice.ended if is_done else None for (_, choice), is_done in zip(self.rows, done, strict=True)]

    def undelivered(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if not (self.rows[row][0].cancelled or self.rows[row][1].delivered)]

    @torch.no_grad()
    def deliver(self, rows: Sequence[int], make_trace: MakeTrace | None, model_is_free: bool) -> None:
        """Sends each row's last event. Those that want no score go first, and the others are scored together."""
        scoring, unscored = self._served.scoring, {}
        for row in self.undelivered(rows):
            job, choice = self.rows[row]
            if job.wanted is None:
                self._finish(row, None)
            elif self._unscorable is not None:
                self._finish(row, scoring.failed(self._unscorable, job.wanted))
            else:
                unscored[row] = Unscored(
                    job.conversation, job.wanted, choice.ids, choice.content, choice.ended,
                    choice.seed, choice.sampling.max_tokens,
                    unsent=choice.unsent(self._served.loaded.tokenizer) if job.wanted.needs_claims else 0,
                    shape=job.shape,
                )  # fmt: skip
        if make_trace is not None and unscored:
            for row, uncertainty in scoring.together(make_trace, unscored, model_is_free):
                self._finish(row, uncertainty)

    def _finish(self, row: int, uncertainty: Uncertainty | None) -> None:
        job, choice = self.rows[row]
        job.mailbox.send(Finish(choice.index, str(choice.finish_reason), uncertainty))
        choice.delivered = True
