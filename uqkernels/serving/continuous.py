"""Continuous batching: requests join the decode loop between two steps, and each answer is scored as it ends."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from uqkernels.engine import loop
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.hf.loop.handover import Handover, Prefilled
from uqkernels.hf.loop.kept_prompts import KeptPrompts
from uqkernels.hf.loop.memory import kept_memory
from uqkernels.hf.loop.warming import capture_ahead, set_aside
from uqkernels.hf.models.anatomy import examine
from uqkernels.serving.answering import OPTIONS, Answering, Served
from uqkernels.serving.batch import answer_in_batches
from uqkernels.serving.settings import Limits
from uqkernels.serving.worker import Generation


@dataclass(eq=False)
class _Running:
    job: Generation
    answering: Answering
    prefilled: Prefilled
    generation: loop.Generation
    kept: object  # its entry among the kept prompts


class Continuous:
    """The worker's `Answerer`. What the loop does not know, or fails on, goes to `answer_in_batches`."""

    def __init__(self, served: Served, limits: Limits) -> None:
        self._served, self._limits, self._anatomy = served, limits, examine(served.loaded.model)
        self._memory, self.kept = kept_memory(self._anatomy), KeptPrompts(limits.prompt_cache)
        self._running: list[_Running] = []
        self._on_the_loop = self._handover(CaptureSpec(())).knows_model

    def _handover(self, spec: CaptureSpec, copies: int = 1) -> Handover:
        model = self._served.loaded.model
        return Handover(model, self._anatomy, spec, runs_on=False, copies=copies, memory=self._memory, kept=self.kept)

    @torch.no_grad()
    def warm_up(self, inputs: dict[str, torch.Tensor], context: int) -> None:
        """On a GPU: size the cache, and capture every graph, so that no request waits for either."""
        limits, scoring = self._limits, self._served.scoring
        # The first call that asks for states makes transformers add hooks, which would cost the graphs later on.
        prefilled = self._handover(CaptureSpec((), prompt_layer=1)).generate(**inputs, **OPTIONS, max_new_tokens=1)
        self._on_the_loop = prefilled is not None
        longest = min(context, limits.max_prompt_tokens + limits.max_tokens)
        if prefilled is not None:
            set_aside(self._memory, limits.max_batch * longest + limits.prompt_cache)
        scoring.warm_up(inputs, limits.max_batch)
        if prefilled is not None:
            capture_ahead(prefilled, limits.max_batch, longest, *scoring.pass_kinds())

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def takes(self, queued: Sequence[Generation]) -> int:
        """How many of the first `queued` jobs can start now. On the loop they join one at a time, between steps."""
        room = self._limits.max_batch - sum(own.generation.running for own in self._running)
        if self._on_the_loop:
            return int(not self._running or (len(queued[0].choices) <= room and self._has_slots(queued[0])))
        sizes = torch.tensor([len(job.choices) for job in queued]).cumsum(0)
        return max(1, int((sizes <= room).sum()))

    def _has_slots(self, job: Generation) -> bool:
        """Kept prompts give way to it."""
        needed = job.conversation.length + sum(choice.sampling.max_tokens for choice in job.choices)
        while self._memory.fixed and self._memory.cache.free < needed:
            if not self.kept.drop_oldest():
                return False
        return True

    @torch.no_grad()
    def start(self, jobs: Sequence[Generation]) -> None:
        joined = False
        try:
            joined = self._on_the_loop and self._has_slots(jobs[0]) and self._join(jobs[0])
        except Exception as error:
            self._served.metrics.left_the_loop(error)
        if not joined:
            answer_in_batches(self._served, jobs)

    def _join(self, job: Generation) -> bool:
        answering, scoring = Answering(self._served, [job]), self._served.scoring
        handover = self._handover(scoring.spec(job.wanted), len(answering.rows))
        prefilled = handover.generate(**job.conversation.inputs, **OPTIONS, max_new_tokens=answering.longest)
        if prefilled is None or (
            self._running and prefilled.runner.calling != self._running[0].prefilled.runner.calling
        ):
            return False
        job.cached_tokens = prefilled.cached_tokens
        self._served.metrics.cached_tokens.inc(prefilled.cached_tokens)
        prefilled = replace(prefilled, processors=[*prefilled.processors, *answering.constraints()])
        generation = prefilled.start(answering, closes=job.wanted is not None and scoring.is_exact)
        kept = self.kept.keep(prefilled.prompt, prefilled.host.ids[0].tolist(), prefilled.states)
        self._settle(running := _Running(job, answering, prefilled, generation, kept))
        self._running += [running] if generation.running else []
        return True

    @torch.no_grad()
    def step(self) -> None:
        self._running = [own for own in self._running if not own.job.cancelled]
        if self._running:
            self._served.metrics.batch_size.observe(sum(own.generation.running for own in self._running))
            failed = self._step(self._running)
            self._running = [own for own in self._running if own.generation.running and own not in failed]
            for job in [own.job for own in failed]:
                answer_in_batches(self._served, [job])

    def _step(self, running: Sequence[_Running]) -> list[_Running]:
        """Returns those that failed. If a step fails for several requests, each is tried alone."""
        try:
            results = loop.step(running[0].prefilled.runner, [own.generation for own in running])
        except Exception as error:
            if len(running) > 1:
                return [failed for own in running for failed in self._step([own])]
            self._served.metrics.left_the_loop(error)
            return list(running)
        failed = []
        for own, result in zip(running, results, strict=True):
            try:
                own.generation.advance(*result)
                self._settle(own)
            except Exception as error:
                self._served.metrics.left_the_loop(error)
                failed.append(own)
        return failed

    def _settle(self, own: _Running) -> None:
        """Scores and delivers the answers that are complete, and keeps the keys of the last."""
        prefilled, generation = own.prefilled, own.generation
        if rows := generation.take_complete():
            own.answering.deliver(rows, functools.partial(prefilled.trace, generation), model_is_free=True)
            ids = [*prefilled.host.ids[0].tolist(), *generation.token_ids[rows[0]]]
            own.kept = self.kept.keep(prefilled.prompt, ids, prefilled.states, rows[0], replacing=own.kept)
