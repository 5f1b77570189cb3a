"""From a job's result to the `uncertainty` object that a client of vLLM's server gets."""

import asyncio
import copy
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from prometheus_client import REGISTRY

from uqkernels.api.showing import view_of
from uqkernels.files.images import read_pages
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claiming import ClaimSettings
from uqkernels.scoring.fields.shape import Shape
from uqkernels.serving.calls import Received
from uqkernels.serving.metrics import ScoreMetrics
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.policy import Policy
from uqkernels.serving.uncertainty import Uncertainty, describe, failed, with_warnings
from uqkernels.vllm import methods
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.inbox import Results
from uqkernels.vllm.jobs import Result, reason, unpack

_NO_SCORE = "it has no score for this answer"


@functools.cache
def _metrics() -> ScoreMetrics:
    """In the registry that vLLM's `/metrics` shows."""
    return ScoreMetrics(REGISTRY)


class ReplyContext(NamedTuple):
    """What a request adds to the description of each of its choices. `shape` is the JSON that it forces."""

    wanted: ScoreOptions
    photos: Sequence[bytes]
    warnings: Sequence[str]
    shape: Shape | None = None


class Describer:
    """Whatever takes more than a moment runs on a thread, with a tokenizer of its own, so that no stream stalls."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        calibration, loaded = checkpoint.calibration, checkpoint.loaded
        offered = tuple(method.name for method in methods.select(checkpoint.settings))
        self.policy = Policy(calibration, offered, claims=checkpoint.settings.claims)
        self._loaded = replace(loaded, processor=copy.deepcopy(loaded.processor))
        self._tokenizer = getattr(self._loaded.processor, "tokenizer", self._loaded.processor)
        self._weights = ClaimSettings.of(VllmAnatomy.of(checkpoint)).weights
        if calibration is not None and calibration.rules:
            self._weights = calibration.doubt_weights(self._weights)
        self._thread = ThreadPoolExecutor(1, "uqkernels-replies")
        _metrics()  # so that the counters are there, at zero, before the first answer

    async def choice(self, results: Results, context: ReplyContext, index: int, received: Received) -> Uncertainty:
        """The object for the choice `index`. A failure gives null scores with the reason."""
        return _metrics().count(await self._choice(results[index], context, received))

    async def _choice(self, result: Result, context: ReplyContext, received: Received) -> Uncertainty:
        wanted = context.wanted
        if "error" in result:
            return failed(result["error"], wanted)
        try:
            if wanted.needs_claims or wanted.tokens:
                found = await asyncio.wrap_future(self._thread.submit(self._describe, result, context, received))
            else:
                found = self._describe(result, context, received)
        except Exception as error:
            return failed(reason(error), wanted)
        return with_warnings(found, context.warnings)

    def _describe(self, result: Result, context: ReplyContext, received: Received) -> Uncertainty:
        def view(shown: Answer) -> str:
            # vLLM shows the model only the first page or frame.
            images = [
                read_pages(file, f"image {n}", pages=[range(1, 2)])[0] for n, file in enumerate(context.photos, 1)
            ]
            return view_of(self._loaded, images, shown).html()

        answer = unpack(result["answer"])
        found = describe(
            answer,
            context.wanted,
            received.text,
            self._tokenizer,
            self.policy.calibration,
            self._weights,
            view,
            context.shape,
            received.calls,
        )
        if scores := {name: score for name, (score, _) in result.get("methods", {}).items()}:
            found["methods"] = scores
        if missing := {name: _NO_SCORE for name, score in scores.items() if score is None}:
            found["method_errors"] = missing
        return found
