"""Scores a batch of jobs, with the same plan, claims and methods as under transformers."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from uqkernels.baselines import Batch, Question
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.hf.models.template import require_questions
from uqkernels.scoring.batches.grid import settings_grid
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.scorer import BatchScorer, ScoreRequest
from uqkernels.scoring.foreign import for_checking
from uqkernels.text.alignment import REASONING, align
from uqkernels.vllm import methods
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.engine import RunPasses, VllmEngine
from uqkernels.vllm.jobs import Job, Result, pack, reason
from uqkernels.vllm.side_pass import PassLimits
from uqkernels.vllm.tracing import read_jobs

_MOST_MASS = 1 << 24  # attention sums in one batch's trace, which the host holds


def _failed(job: Job, error: Exception) -> Result:
    return {"error": reason(error)}


class JobScorer:
    """A job that cannot be scored gets an error, and the others their scores."""

    def __init__(self, run_passes: RunPasses, vllm_config: Any) -> None:
        checkpoint = Checkpoint(vllm_config)
        settings, calibration = checkpoint.settings, checkpoint.calibration
        self._run_passes, self._limits = run_passes, PassLimits(vllm_config)
        self._anatomy, self._loaded = VllmAnatomy.of(checkpoint), checkpoint.loaded
        self._always_claims = bool(calibration and calibration.rules)
        config, layers = settings.config, [range(*own) for own in settings.grid_layers]
        grid = settings_grid(self._anatomy, layers, settings.grid_ratios, ["cached"], settings.alpha)
        config = grid[0] if calibration is None and (layers or settings.grid_ratios) else config
        grid_or_fitted = [config] if calibration else [config, *grid[1:]]
        self._scorer = BatchScorer(self._anatomy, self._loaded, grid_or_fitted, calibration, methods.select(settings))
        self._scorer.warm_up()
        self._checker = copy.copy(self._scorer)
        self._checker.plan = for_checking(self._scorer.plan)

    def _check(self, job: Job) -> None:
        if max(job.answer) >= (size := self._anatomy.text_config.vocab_size):  # on a GPU, it would end the process
            raise InputError(f"the answer has a token id outside the vocabulary of {size}")
        if unknown := set(job.order.methods) - self._scorer.methods.keys():
            raise InputError(f"this engine was not started with the method {min(unknown)[:40]!r}")
        if job.adapter is not None and self._scorer.plan.calibration is not None:
            raise UnsupportedError("the calibration was fitted to the model without this LoRA adapter")
        if job.order.check:
            require_questions(self._loaded, "checking a text", self._anatomy)

    def score(self, jobs: Sequence[Job]) -> list[Result]:
        results: dict[int, Result] = {}
        for index, job in enumerate(jobs):
            try:
                self._check(job)
            except UQKernelsError as error:
                results[index] = {"error": str(error)}
        for batch in self._batches({index: job for index, job in enumerate(jobs) if index not in results}):
            results.update(zip(batch, isolating(self._score, list(batch.values()), _failed), strict=True))
        return [results[index] for index in range(len(jobs))]

    def _batches(self, jobs: dict[int, Job]) -> Iterator[dict[int, Job]]:
        """All of `jobs` together, unless their attention sums would be too large or they are of different kinds."""
        kinds = defaultdict(list)
        for index, job in jobs.items():
            kinds[job.order.grid, job.order.check, job.adapter and job.adapter.lora_int_id].append((index, job))
        for (grid, *_), own in kinds.items():
            spec = self._scorer.spec([ScoreRequest(grid=grid, methods=job.order.methods) for _, job in own])
            longest = max(job.cached for _, job in own)
            size = max(1, _MOST_MASS // torch.Size(spec.mass_shape(self._anatomy.heads, 1, longest)).numel())
            yield from (dict(own[first : first + size]) for first in range(0, len(own), size))

    def _unsent(self, job: Job) -> int:
        """The characters from the answer's stop string on. Its last token completed that string."""
        if job.stop is None:
            return 0
        before, text = (
            align(self._loaded.processor, ids, keep=REASONING).text for ids in (job.answer[:-1], job.answer)
        )
        start = text.find(job.stop, max(len(before) - len(job.stop), 0))
        return 0 if start < 0 else len(text) - start

    def _request(self, job: Job) -> ScoreRequest:
        order, claims = job.order, job.order.claims or self._always_claims
        return ScoreRequest(
            claims=claims, grid=order.grid, by_layer=True, methods=order.methods, unsent=self._unsent(job)
        )

    def _score(self, jobs: Sequence[Job]) -> list[Result]:
        requests, scorer = list(map(self._request, jobs)), self._checker if jobs[0].order.check else self._scorer
        trace = read_jobs(VllmEngine(self._run_passes, self._limits, self._anatomy, jobs), jobs, scorer.spec(requests))
        batch = Batch(
            self._loaded, [Question([], "", seed=job.order.seed) for job in jobs], scorer.plan.config,
            trace.token_ids, make_trace=lambda: trace, model_is_free=False, examined=self._anatomy,
        )  # fmt: skip
        results = []
        for answer, recorded, scores, _ in scorer.score(batch, requests):
            assert answer is not None
            more = {"grid": recorded and recorded._asdict(), "methods": scores}
            results.append({"answer": pack(answer), **{name: x for name, x in more.items() if x}})
        return results
