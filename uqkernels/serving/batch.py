"""Generating a batch of requests, and scoring each sequence at the step where it ends."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.hf.engine.linear import few_row_products
from uqkernels.hf.models.loading import LoadedModel, end_tokens
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_steps
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.scoring import Scoring, Uncertainty
from uqkernels.serving.worker import Generation

# Each choice samples for itself, and stops for itself.
_OPTIONS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
    "disable_compile": True,
}


class Delta(NamedTuple):
    choice: int
    text: str
    logprobs: list[dict[str, Any]]


class Finish(NamedTuple):
    choice: int
    reason: str
    uncertainty: Uncertainty | None


class Batcher:
    def __init__(self, loaded: LoadedModel, scoring: Scoring, metrics: Metrics) -> None:
        self.loaded, self.scoring, self.metrics = loaded, scoring, metrics

    def __call__(self, jobs: Sequence[Generation]) -> None:
        """After a failure each request resumes alone, and one that fails again resumes unobserved."""
        jobs = [job for job in jobs if not job.cancelled and not all(choice.delivered for choice in job.choices)]
        if not jobs:
            return
        try:
            return _Run(self, jobs).generate()
        except Exception as error:
            failure = error.with_traceback(None)  # its frames hold the cache
        if len(jobs) > 1:
            for job in jobs:
                self([job])
        elif jobs[0].wanted is None:
            jobs[0].mailbox.send(failure)
        else:
            try:
                _Run(self, jobs, failure).generate()
            except Exception as error:
                jobs[0].mailbox.send(error)
        return None


class _Run:
    """One `generate` call. `unscorable` is why it goes unobserved."""

    def __init__(self, batcher: Batcher, jobs: Sequence[Generation], unscorable: Exception | None = None) -> None:
        self._loaded, self._scoring, self._metrics = batcher.loaded, batcher.scoring, batcher.metrics
        self._rows = [(job, choice) for job in jobs for choice in job.choices if not choice.delivered]
        self._unscorable, self._ends = unscorable, end_tokens(self._loaded.model)
        self._recorder: Recorder | None = None
        self._steps = 0

    def generate(self) -> None:
        model, rows = self._loaded.model, self._rows
        self._metrics.batch_size.observe(len(rows))
        self._started = time.perf_counter()
        conversations = [job.conversation for job, _ in rows]
        inputs = conversations[0].inputs if len(rows) == 1 else self._loaded.encode([c.turns for c in conversations])
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            stack.enter_context(few_row_products(model))
            stack.enter_context(model.register_forward_hook(self._keep_logits))
            if self._unscorable is None and any(job.wanted for job, _ in rows):
                recorder = self._recorder = self._scoring.recorder()
                recorder.after_step = self._deliver
                stack.callback(setattr, recorder, "after_step", None)  # a cycle would keep the cache alive
                stack.enter_context(recorder.attached())
            longest = max(choice.sampling.max_tokens for _, choice in rows)
            model.generate(
                **inputs,
                **_OPTIONS,
                max_new_tokens=longest,
                logits_processor=[self._draw],
                stopping_criteria=[self._step],
            )

    def _keep_logits(self, module: Any, args: Any, output: Any) -> None:
        self._logits = output.logits[:, -1]

    def _draw(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = scores.argmax(-1)
        for row, (_, choice) in enumerate(self._rows):
            if self._steps < len(choice.ids):  # drawn, and sent, before an earlier run failed
                tokens[row] = choice.ids[self._steps]
            elif choice.finish_reason is None:
                tokens[row] = choice.draw(scores[row])
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0.0)

    def _step(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if self._steps == 0:
            self._metrics.seconds.labels("prefill").observe(time.perf_counter() - self._started)
            self._started = time.perf_counter()
        self._steps += 1
        tokenizer = self._loaded.tokenizer
        for row, ((job, choice), token) in enumerate(zip(self._rows, input_ids[:, -1].tolist(), strict=True)):
            if not job.cancelled and choice.finish_reason is None and self._steps > len(choice.ids):
                text = choice.add(token, token in self._ends, tokenizer)
                logprobs = [] if token in self._ends else choice.logprobs(self._logits[row], tokenizer)
                self._metrics.tokens.inc()
                if text or logprobs:
                    job.mailbox.send(Delta(choice.index, text, logprobs))
        done = [job.cancelled or (c.finish_reason is not None and self._steps >= len(c.ids)) for job, c in self._rows]
        self._ending = [
            row for row, (job, c) in enumerate(self._rows) if done[row] and not (job.cancelled or c.delivered)
        ]
        if self._recorder is None:
            self._deliver()
        return torch.tensor(done, device=input_ids.device)

    def _deliver(self) -> None:
        for row in sorted(self._ending, key=lambda row: self._rows[row][0].wanted is not None):
            job, choice = self._rows[row]
            self._metrics.seconds.labels("decode").observe(time.perf_counter() - self._started)
            job.mailbox.send(Finish(choice.index, str(choice.finish_reason), self._score(row)))
            choice.delivered = True

    def _score(self, row: int) -> Uncertainty | None:
        recorder, wanted = self._recorder, self._rows[row][0].wanted
        if wanted is None:
            return None
        if recorder is None:
            assert self._unscorable is not None
            return self._scoring.failed(self._unscorable, wanted)
        try:
            return self._scoring.of(lambda: trace_steps(recorder, self._steps, [row]), wanted)
        except Exception as error:
            return self._scoring.failed(error, wanted)
