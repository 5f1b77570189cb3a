"""Answers a fixed batch of requests through `generate()`, for a model that the decode loop does not know.

Each answer is scored at the step where it ends, and all those that end in one step share a pass.
"""

import contextlib
import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from uqkernels.hf.fuse.linear import few_row_products
from uqkernels.hf.loop.steering import steer
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.tracing import trace_steps
from uqkernels.serving.answering import OPTIONS, Answering, Served
from uqkernels.serving.joining import image_layout, join
from uqkernels.serving.worker import Generation


def answer_in_batches(served: Served, jobs: Sequence[Generation]) -> None:
    """As one batch, unless their images have shapes that cannot share a tensor."""
    layouts = [image_layout(job.conversation.inputs) for job in jobs]
    for_texts = next(filter(None, layouts), None)
    groups: dict[Hashable, list[Generation]] = {}
    for job, layout in zip(jobs, layouts, strict=True):
        groups.setdefault(layout or for_texts, []).append(job)
    for group in groups.values():
        _answer(served, group)


def _answer(served: Served, jobs: Sequence[Generation]) -> None:
    """After a failure each job resumes alone, and after another it resumes unscored."""
    jobs = [job for job in jobs if not job.cancelled and not all(choice.delivered for choice in job.choices)]
    if not jobs:
        return
    try:
        return _Batch(served, jobs).generate()
    except Exception as error:
        failure = error.with_traceback(None)  # its frames hold the cache
    if len(jobs) > 1:
        for job in jobs:
            _answer(served, [job])
    elif jobs[0].wanted is None:
        jobs[0].mailbox.send(failure)
    else:
        try:
            _Batch(served, jobs, failure).generate()
        except Exception as error:
            jobs[0].mailbox.send(error)
    return None


class _Batch(Answering):
    """One `generate` call."""

    _recorder: Recorder | None = None

    def generate(self) -> None:
        loaded = self._served.loaded
        inputs = join([job.conversation.inputs for job, _ in self.rows], loaded.tokenizer.pad_token_id)
        with torch.inference_mode(), few_row_products(loaded.model):
            with contextlib.ExitStack() as stack:
                if self._unscorable is None and (wanted := [job.wanted for job, _ in self.rows if job.wanted]):
                    recorder = self._recorder = self._served.scoring.recorder(wanted)
                    recorder.after_step = self._after_step
                    stack.callback(setattr, recorder, "after_step", None)  # a cycle would keep the cache alive
                    stack.enter_context(recorder.attached())
                steer(loaded.model, self, self.constraints(), **inputs, **OPTIONS, max_new_tokens=self.longest)
            self._deliver(self.ended, model_is_free=True)

    def accept(self, *chosen: Tensor) -> list[bool | None]:
        self._served.metrics.batch_size.observe(len(self.rows) - len(self.ended))
        endings = super().accept(*chosen)
        if self._recorder is None:
            self._deliver(self.ended, model_is_free=False)
        return endings

    def _after_step(self) -> None:
        """Delivers the rows that have ended, except those whose methods must wait for the model to be free."""
        rows, methods = self.undelivered(self.ended), self._served.scoring.methods
        ready = [row for row in rows if not methods.run_the_model(self.rows[row][0].wanted)]
        if ready == rows or len(self.ended) < len(self.rows):  # otherwise all share the pass after this last step
            self._deliver(ready, model_is_free=False)

    def _deliver(self, rows: Sequence[int], model_is_free: bool) -> None:
        make_trace = None if self._recorder is None else functools.partial(trace_steps, self._recorder, self.steps)
        self.deliver(rows, make_trace, model_is_free)
