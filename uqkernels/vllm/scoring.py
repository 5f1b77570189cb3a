"""Scores the jobs of one step, in the worker, with the same plan, claims and methods as under transformers."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from uqkernels.baselines import Batch, Question
from uqkernels.baselines.method import capture_spec, checked_scores, needs_of
from uqkernels.claims.mentions import find_mentions
from uqkernels.errors import InputError
from uqkernels.evaluation.run.grid import score_grid, settings_grid
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.trace import Trace
from uqkernels.passes.segments import PassOptions, Segment
from uqkernels.text import REASONING, align
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.scoring import ScoringPlan
from uqkernels.vllm import methods
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.decoder import Decoder
from uqkernels.vllm.engine import VllmEngine
from uqkernels.vllm.jobs import Job, Order, Result, pack, reason
from uqkernels.vllm.tracing import read_jobs

_MOST_MASS = 1 << 24  # attention sums in one batch's trace. They lie outside the memory that vLLM has planned for


class JobScorer:
    """`score` never raises, since an exception in a step would end the engine."""

    def __init__(self, decoder: Decoder, vllm_config: Any) -> None:
        checkpoint = Checkpoint(vllm_config, decoder.device)
        settings, calibration = checkpoint.settings, checkpoint.calibration
        self._decoder, self._max_rows = decoder, settings.rows(vllm_config)
        self._anatomy, self._loaded = VllmAnatomy.of(checkpoint), checkpoint.loaded
        self._always_claims = bool(calibration and calibration.rules)
        config, layers = settings.config, [range(*own) for own in settings.grid_layers]
        grid = settings_grid(self._anatomy, layers, settings.grid_ratios, ["cached"], settings.alpha)
        config = grid[0] if calibration is None and (layers or settings.grid_ratios) else config
        self._plan = ScoringPlan.make(self._anatomy, config, calibration, self._loaded.processor, claims=True)
        self._grid = [self._plan.config] if calibration else grid
        self._methods = {method.name: method for method in methods.select(settings)}
        self._warm_up()

    def _warm_up(self) -> None:
        """Loads what claims need, and runs a pass that reads no cache, so that a model that fails does so now."""
        question_template(self._anatomy, self._loaded.processor)
        find_mentions("There are two cats on the red sofa, and one of them sleeps.", False, False)
        job = Job(Order(ticket=""), [0], [0], [], ([],) * (1 + max(c.group for c in self._decoder.caches)), [], None)
        asked: dict[str, Any] = {"predicting": range(2), "targets": [0, 0], "state_rows": [0]}
        needs_states = self._spec([job], list(self._methods)).detail
        options = PassOptions(state_layers=(self._anatomy.depth,) if needs_states else ())
        self._engine([job]).run([Segment(sequence=0, prefix=0, tokens=[0, 0], start=0, **asked)], options)

    def _engine(self, jobs: Sequence[Job]) -> VllmEngine:
        return VllmEngine(self._decoder, self._anatomy, jobs, self._max_rows)

    def _spec(self, jobs: Sequence[Job], names: Sequence[str]) -> CaptureSpec:
        if any(job.order.grid for job in jobs):
            return CaptureSpec(self._anatomy.attention_layers, detail=True)
        needs = [needs_of(self._methods[name]) for name in names]
        return replace(capture_spec(self._anatomy, needs, self._plan.spec), prompt_layer=None)

    def _check(self, job: Job) -> None:
        if max(job.answer) >= (size := self._anatomy.text_config.vocab_size):  # on a GPU, it would end the process
            raise InputError(f"the answer has a token id outside the vocabulary of {size}")
        if unknown := set(job.order.methods) - self._methods.keys():
            raise InputError(f"this engine was not started with the method {min(unknown)[:40]!r}")

    def score(self, jobs: Sequence[Job]) -> list[Result]:
        results: dict[int, Result] = {}
        for index, job in enumerate(jobs):
            try:
                self._check(job)
            except InputError as error:
                results[index] = {"error": str(error)}
        for batch in self._batches({index: job for index, job in enumerate(jobs) if index not in results}):
            results.update(zip(batch, self._isolating(list(batch.values())), strict=True))
        return [results[index] for index in range(len(jobs))]

    def _batches(self, jobs: dict[int, Job]) -> Iterator[dict[int, Job]]:
        """All of `jobs` together, unless their attention sums would be too large or only some are for `run`."""
        for grid in {job.order.grid for job in jobs.values()}:
            own = [(index, job) for index, job in jobs.items() if job.order.grid == grid]
            spec = self._spec([own[0][1]], [name for _, job in own for name in job.order.methods])
            longest = max(job.cached for _, job in own)
            size = max(1, _MOST_MASS // torch.Size(spec.mass_shape(self._anatomy, 1, longest)).numel())
            yield from (dict(own[first : first + size]) for first in range(0, len(own), size))

    def _isolating(self, jobs: Sequence[Job]) -> list[Result]:
        """If the batch fails, each job is tried alone, so that only the one at fault gets no score."""
        try:
            return self._score(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [{"error": reason(error)}]
        return [result for job in jobs for result in self._isolating([job])]

    def _unsent(self, job: Job) -> int:
        """The characters from the answer's stop string on. Its last token completed that string."""
        if job.stop is None:
            return 0
        before, text = (
            align(self._loaded.processor, ids, keep=REASONING).text for ids in (job.answer[:-1], job.answer)
        )
        start = text.find(job.stop, max(len(before) - len(job.stop), 0))
        return 0 if start < 0 else len(text) - start

    def _answers(self, jobs: Sequence[Job], trace: Trace) -> list[Answer]:
        claims = [job.order.claims or self._always_claims for job in jobs]
        return self._plan.score(trace, claims, [self._unsent(job) for job in jobs])

    def _score(self, jobs: Sequence[Job]) -> list[Result]:
        names = [name for name in self._methods if any(name in job.order.methods for job in jobs)]
        trace = read_jobs(self._engine(jobs), jobs, self._spec(jobs, names))
        questions = [Question([], "", seed=job.order.seed) for job in jobs]
        batch = Batch(
            self._loaded, questions, self._plan.config, trace.token_ids, make_trace=lambda: trace, model_is_free=False
        )
        if jobs[0].order.grid:
            results = self._recorded(batch, jobs)
        else:
            results = [{"answer": pack(answer)} for answer in self._answers(jobs, trace)]
        for name in names:
            scores, seconds = batch.timed(functools.partial(checked_scores, self._methods[name]))
            for job, result, score in zip(jobs, results, scores, strict=True):
                if name in job.order.methods:
                    result.setdefault("methods", {})[name] = (score, seconds)
        return results

    def _recorded(self, batch: Batch, jobs: Sequence[Job]) -> list[Result]:
        """Each answer, with all else that goes into its row of a results file."""
        found = score_grid(batch, self._grid, functools.partial(self._answers, jobs), [True] * len(jobs))
        return [{"answer": pack(one.answer), "grid": one._asdict() | {"answer": None}} for one in found]
