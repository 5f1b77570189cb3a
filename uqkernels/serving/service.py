"""The state of a running server: the model, its worker thread, the scoring settings and the metrics."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, Turn
from uqkernels.images import drawn_shapes
from uqkernels.serving.batch import Batcher
from uqkernels.serving.intake import Conversation, Intake
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.protocol import ApiError, Message, TextPart
from uqkernels.serving.scoring import Scoring
from uqkernels.serving.settings import Settings
from uqkernels.serving.worker import Worker


class Service:
    intake: Intake
    worker: Worker

    def __init__(self, loaded: LoadedModel, settings: Settings) -> None:
        self.loaded, self.settings, self.name = loaded, settings, settings.model["name"]
        self.metrics = Metrics()
        self.scoring = Scoring(loaded, settings, self.metrics)
        self.instruction = settings.calibration.settings["instruction"] if settings.calibration else None
        self.ready = self.broken = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The warm-up runs in the background, so that the server is live while it is not yet ready."""
        limits, model = self.settings.limits, self.loaded.model
        async with contextlib.AsyncExitStack() as stack:
            if FeatureStore.supports(model):
                store = stack.enter_context(FeatureStore(max_bytes=limits.feature_cache << 20).attach(model))
                self.metrics.feature_hits.set_function(lambda: store.hits)
            self.intake = Intake(self.loaded, self.settings)
            stack.push_async_callback(self.intake.close)
            self.worker = Worker(Batcher(self.loaded, self.scoring, self.metrics), limits.max_batch, self.metrics)
            stack.callback(self.worker.close)
            self.warming = asyncio.create_task(self._warm_up())
            stack.callback(self.warming.cancel)
            yield

    async def _warm_up(self) -> None:
        """A model that cannot be scored fails here, before it has a client."""
        turns = [Turn("user", [drawn_shapes(), "What is this?"])]
        try:
            await self.worker.call(lambda: self.scoring.warm_up(self.loaded.encode([turns])))
            self.ready = True
        except Exception:
            logging.getLogger("uqkernels").exception("the warm-up failed")
            self.broken = True

    def is_alive(self) -> bool:
        return self.worker.thread.is_alive() and not self.broken

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self.name:
            raise ApiError(404, f"this server has only the model {self.name}", "model", "model_not_found")

    async def read(self, messages: list[Message]) -> Conversation:
        """Encodes `messages`. A calibration's instruction is first added to them, in place, as it was when fitting."""
        texts = [part for part in messages[-1].content if isinstance(part, TextPart)]
        if texts:
            texts[-1].text = self.scoring.policy.instructed(texts[-1].text)
        with self.metrics.seconds.labels("preprocessing").time():
            return await self.intake.read(messages)
