"""Scores the jobs of one step, in the worker, with the same plan, claims and methods as under transformers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from uqkernels.baselines import Batch, Question
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.errors import InputError
from uqkernels.scoring.batches.grid import settings_grid
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.scorer import BatchScorer, ScoreRequest
from uqkernels.text.alignment import REASONING, align
from uqkernels.vllm import methods
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.decoder import Decoder
from uqkernels.vllm.engine import VllmEngine
from uqkernels.vllm.jobs import Job, Order, Result, pack, reason
from uqkernels.vllm.tracing import read_jobs

_MOST_MASS = 1 << 24  # attention sums in one batch's trace. They lie outside the memory that vLLM has planned for


def _failed(job: Job, error: Exception) -> Result:
    return {"error": reason(error)}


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
        grid_or_fitted = [config] if calibration else [config, *grid[1:]]
        self._scorer = BatchScorer(self._anatomy, self._loaded, grid_or_fitted, calibration, methods.select(settings))
        self._warm_up()

    def _warm_up(self) -> None:
        """Runs a pass that reads no cache, so that a model that fails does so now."""
        self._scorer.warm_up()
        job = Job(Order(ticket=""), [0], [0], [], ([],) * (1 + max(c.group for c in self._decoder.caches)), [], None)
        asked: dict[str, Any] = {"predicting": range(2), "targets": [0, 0], "state_rows": [0]}
        needs_states = self._scorer.spec([ScoreRequest(methods=list(self._scorer.methods))]).detail
        options = PassOptions(state_layers=(self._anatomy.depth,) if needs_states else ())
        self._engine([job]).run([Segment(sequence=0, prefix=0, tokens=[0, 0], start=0, **asked)], options)

    def _engine(self, jobs: Sequence[Job]) -> VllmEngine:
        return VllmEngine(self._decoder, self._anatomy, jobs, self._max_rows)

    def _check(self, job: Job) -> None:
        if max(job.answer) >= (size := self._anatomy.text_config.vocab_size):  # on a GPU, it would end the process
            raise InputError(f"the answer has a token id outside the vocabulary of {size}")
        if unknown := set(job.order.methods) - self._scorer.methods.keys():
            raise InputError(f"this engine was not started with the method {min(unknown)[:40]!r}")

    def score(self, jobs: Sequence[Job]) -> list[Result]:
        results: dict[int, Result] = {}
        for index, job in enumerate(jobs):
            try:
                self._check(job)
            except InputError as error:
                results[index] = {"error": str(error)}
        for batch in self._batches({index: job for index, job in enumerate(jobs) if index not in results}):
            results.update(zip(batch, isolating(self._score, list(batch.values()), _failed), strict=True))
        return [results[index] for index in range(len(jobs))]

    def _batches(self, jobs: dict[int, Job]) -> Iterator[dict[int, Job]]:
        """All of `jobs` together, unless their attention sums would be too large or only some are for `run`."""
        for grid in {job.order.grid for job in jobs.values()}:
            own = [(index, job) for index, job in jobs.items() if job.order.grid == grid]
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
        requests = list(map(self._request, jobs))
        trace = read_jobs(self._engine(jobs), jobs, self._scorer.spec(requests))
        batch = Batch(
            self._loaded, [Question([], "", seed=job.order.seed) for job in jobs], self._scorer.plan.config,
            trace.token_ids, make_trace=lambda: trace, model_is_free=False, examined=self._anatomy,
        )  # fmt: skip
        results = []
        for answer, recorded, scores, _ in self._scorer.score(batch, requests):
            assert answer is not None
            more = {"grid": recorded and recorded._asdict(), "methods": scores}
            results.append({"answer": pack(answer), **{name: x for name, x in more.items() if x}})
        return results
