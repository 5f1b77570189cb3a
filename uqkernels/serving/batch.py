"""Generates the answers of a batch of requests, and scores each at the step where it ends.

A row of the batch is one choice of one request. All the rows that end in the same step are scored in one pass.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.fields.constraint import JsonConstraint
from uqkernels.hf.branches.sampling import force_tokens
from uqkernels.hf.engine.linear import few_row_products
from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.loading import LoadedModel, end_tokens
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_steps
from uqkernels.hf.patching import override
from uqkernels.serving.decoding import Choice
from uqkernels.serving.joining import image_layout, join
from uqkernels.serving.logprobs import Speller
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.scoring import Scoring, Unscored
from uqkernels.serving.uncertainty import Uncertainty
from uqkernels.serving.worker import Generation

# `generate` only runs the model. Each `Choice` draws its own tokens and decides when to stop.
_OPTIONS = {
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


class Batcher:
    def __init__(self, loaded: LoadedModel, scoring: Scoring, metrics: Metrics) -> None:
        self.loaded, self.scoring, self.metrics = loaded, scoring, metrics
        self.speller = Speller(loaded.tokenizer, end_tokens(loaded.model))

    def __call__(self, jobs: Sequence[Generation]) -> None:
        """Answers `jobs`: as one batch, unless their images have shapes that cannot share a tensor."""
        layouts = [image_layout(job.conversation.inputs) for job in jobs]
        for_texts = next(filter(None, layouts), None)
        groups: dict[Hashable, list[Generation]] = {}
        for job, layout in zip(jobs, layouts, strict=True):
            groups.setdefault(layout or for_texts, []).append(job)
        for group in groups.values():
            self._answer(group)

    def _answer(self, jobs: Sequence[Generation]) -> None:
        """Answers `jobs` as one batch. After a failure each resumes alone, and after another it resumes unscored."""
        jobs = [job for job in jobs if not job.cancelled and not all(choice.delivered for choice in job.choices)]
        if not jobs:
            return
        try:
            return _Run(self, jobs).generate()
        except Exception as error:
            failure = error.with_traceback(None)  # its frames hold the cache
        if len(jobs) > 1:
            for job in jobs:
                self._answer([job])
        elif jobs[0].wanted is None:
            jobs[0].mailbox.send(failure)
        else:
            try:
                _Run(self, jobs, failure).generate()
            except Exception as error:
                jobs[0].mailbox.send(error)
        return None


class _Run:
    """One `generate` call. With `unscorable`, nothing is recorded, and that error takes the place of each score."""

    def __init__(self, batcher: Batcher, jobs: Sequence[Generation], unscorable: Exception | None = None) -> None:
        self._loaded, self._scoring, self._metrics = batcher.loaded, batcher.scoring, batcher.metrics
        self._speller = batcher.speller
        self._rows = [(job, choice) for job in jobs for choice in job.choices if not choice.delivered]
        self._unscorable, self._ends = unscorable, end_tokens(self._loaded.model)
        self._recorder: Recorder | None = None
        self._steps = 0
        self._ended: list[int] = []  # the rows that are done generating
        self._all_done = False

    def generate(self) -> None:
        model, rows = self._loaded.model, self._rows
        self._metrics.batch_size.observe(len(rows))
        self._started = time.perf_counter()
        inputs = join([job.conversation.inputs for job, _ in rows], self._loaded.tokenizer.pad_token_id)
        shapes = [job.shape for job, _ in rows]
        constraints = [JsonConstraint(model, self._loaded.tokenizer, shapes)] if any(shapes) else []
        with torch.inference_mode(), few_row_products(model):
            with contextlib.ExitStack() as stack:
                # A forward hook on the model would do, but the scoring pass cannot fuse the head of a hooked model.
                stack.enter_context(override(unwrap(model), "_update_model_kwargs_for_generation", self._keep_logits))
                if self._unscorable is None and (wanted := [job.wanted for job, _ in rows if job.wanted]):
                    recorder = self._recorder = self._scoring.recorder(wanted)
                    recorder.after_step = self._after_step
                    stack.callback(setattr, recorder, "after_step", None)  # a cycle would keep the cache alive
                    stack.enter_context(recorder.attached())
                longest = max(choice.sampling.max_tokens for _, choice in rows)
                model.generate(
                    **inputs,
                    **_OPTIONS,
                    max_new_tokens=longest,
                    logits_processor=[*constraints, self._draw],
                    stopping_criteria=[self._step],
                )
            self._deliver(self._ended, model_is_free=True)

    def _keep_logits(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps the raw logits for `logprobs`, since a logits processor gets them after any penalty."""
        self._logits = outputs.logits[:, -1]
        return original(outputs, *args, **kwargs)

    def _draw(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The logits processor, which leaves each row the one token that its choice drew."""
        tokens = scores.argmax(-1)
        for row, (_, choice) in enumerate(self._rows):
            if self._steps < len(choice.ids):  # drawn, and sent, before an earlier run failed
                tokens[row] = choice.ids[self._steps]
            elif choice.finish_reason is None:
                tokens[row] = choice.draw(scores[row])
        return force_tokens(scores, tokens)

    def _step(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        """The stopping criterion. It sends each row's new text, and returns which rows are done."""
        if self._steps == 0:
            self._metrics.seconds.labels("prefill").observe(time.perf_counter() - self._started)
            self._started = time.perf_counter()
        self._steps += 1
        tokenizer = self._loaded.tokenizer
        for row, ((job, choice), token) in enumerate(zip(self._rows, input_ids[:, -1].tolist(), strict=True)):
            if not job.cancelled and choice.finish_reason is None and self._steps > len(choice.ids):
                text = choice.add(token, token in self._ends, tokenizer)
                logprobs = [] if token in self._ends else self._logprobs(row, choice)
                self._metrics.tokens.inc()
                if choice.finish_reason is not None:
                    self._metrics.seconds.labels("decode").observe(time.perf_counter() - self._started)
                if text or logprobs:
                    job.mailbox.send(Delta(choice.index, text, logprobs))
        done = [job.cancelled or (c.finish_reason is not None and self._steps >= len(c.ids)) for job, c in self._rows]
        self._ended, self._all_done = [row for row, is_done in enumerate(done) if is_done], all(done)
        if self._recorder is None:
            self._deliver(self._ended, model_is_free=False)
        return torch.tensor(done, device=input_ids.device)

    def _logprobs(self, row: int, choice: Choice) -> list[dict[str, Any]]:
        top, keep = choice.sampling.top_logprobs, choice.sampling.keep
        return [] if top is None else [self._speller.entry(choice.ids, self._logits[row], top, keep)]

    def _after_step(self) -> None:
        """Delivers the rows that have ended, except those whose methods must wait for the model to be free."""
        rows = self._undelivered(self._ended)
        ready = [row for row in rows if not self._scoring.methods.run_the_model(self._rows[row][0].wanted)]
        if ready == rows or not self._all_done:  # otherwise all of them share the pass after this last step
            self._deliver(ready, model_is_free=False)

    def _undelivered(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if not (self._rows[row][0].cancelled or self._rows[row][1].delivered)]

    def _deliver(self, rows: Sequence[int], model_is_free: bool) -> None:
        """Sends each row's last event. Those that want no score go first, and the others are scored together."""
        recorder, unscored = self._recorder, {}
        for row in self._undelivered(rows):
            job, choice = self._rows[row]
            if job.wanted is None:
                self._finish(row, None)
            elif self._unscorable is not None:
                self._finish(row, self._scoring.failed(self._unscorable, job.wanted))
            else:
                unscored[row] = Unscored(
                    job.conversation, job.wanted, choice.ids, choice.content, choice.ended,
                    choice.seed, choice.sampling.max_tokens,
                    unsent=choice.unsent(self._loaded.tokenizer) if job.wanted.needs_claims else 0, shape=job.shape,
                )  # fmt: skip
        if recorder is not None and unscored:
            make_trace = functools.partial(trace_steps, recorder, self._steps)
            for row, uncertainty in self._scoring.together(make_trace, unscored, model_is_free):
                self._finish(row, uncertainty)

    def _finish(self, row: int, uncertainty: Uncertainty | None) -> None:
        job, choice = self._rows[row]
        job.mailbox.send(Finish(choice.index, str(choice.finish_reason), uncertainty))
        choice.delivered = True
