"""The state of a running server: the model, its worker thread, the scoring settings and the metrics."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace

from uqkernels.files.images import drawn_shapes
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.serving.answering import Served
from uqkernels.serving.continuous import Continuous
from uqkernels.serving.gate import Drain
from uqkernels.serving.intake import Conversation, Intake, Prompt
from uqkernels.serving.messages import TextPart
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.protocol import ApiError
from uqkernels.serving.sampling import checkpoint_sampling
from uqkernels.serving.scoring import Scoring
from uqkernels.serving.settings import Settings
from uqkernels.serving.threads import end_own_team
from uqkernels.serving.worker import Worker


class Service:
    intake: Intake
    answerer: Continuous
    worker: Worker

    def __init__(self, loaded: LoadedModel, settings: Settings) -> None:
        self.loaded, self.settings, self.names = loaded, settings, settings.names or (settings.model["name"],)
        self.name = self.names[0]
        self.metrics = Metrics()
        self.scoring = Scoring(loaded, settings, self.metrics)
        self.special_tokens = tuple(x.content for x in loaded.tokenizer.added_tokens_decoder.values() if x.special)
        self.sampling_defaults = checkpoint_sampling(loaded.model)
        self.drain = Drain()
        self._preparing, self._unprepared = asyncio.Lock(), 0
        self.ready = self.broken = False
        end_own_team()  # which loading the model has started

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The warm-up runs in the background, so that the server is live while it is not yet ready."""
        limits, model = self.settings.limits, self.loaded.model
        async with contextlib.AsyncExitStack() as stack:
            if FeatureStore.supports(model):
                store = stack.enter_context(FeatureStore(max_bytes=limits.feature_cache << 20).attach(model))
                self.metrics.feature_hits.set_function(lambda: store.hits)
            self.intake = Intake(self.loaded, self.settings, self.scoring.policy)
            stack.push_async_callback(self.intake.close)
            # In front of an upstream, the model only scores, one answer at a time.
            running = replace(limits, max_batch=1, prompt_cache=0) if self.settings.upstream else limits
            self.answerer = Continuous(Served(self.loaded, self.scoring, self.metrics), running)
            self.worker = Worker(self.answerer, self.metrics)
            stack.callback(self.worker.close)
            self.metrics.queue_depth.set_function(lambda: self.worker.queued + self._unprepared)
            self.warming = asyncio.create_task(self._warm_up())
            stack.callback(self.warming.cancel)
            yield

    async def _warm_up(self) -> None:
        """A model that cannot be scored fails here, before it has a client."""
        turns = [Turn("user", [drawn_shapes(), "What is this?"])]
        try:
            await self.worker.call(lambda: self.answerer.warm_up(self.loaded.encode([turns]), self.intake.context))
            self.ready = True
        except Exception:
            logging.getLogger("uqkernels").exception("the warm-up failed")
            self.broken = True

    def is_alive(self) -> bool:
        return self.worker.thread.is_alive() and not self.broken

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            raise ApiError(404, f"this server has only the model {self.name}", "model", "model_not_found")

    async def read(self, prompt: Prompt) -> Conversation:
        """Encodes `prompt`, once the queue has room for it. Until then it holds only its compressed files.

        A calibration's instruction is first added to the last question, in place, as it was when fitting.
        """
        question = next((own.content for own in reversed(prompt.messages) if own.role == "user"), [])
        if texts := [part for part in question if isinstance(part, TextPart)]:
            texts[-1].text = self.scoring.policy.instructed(texts[-1].text)
        files = await self.intake.files(prompt)
        self._unprepared += 1
        try:
            async with self._preparing:
                await self.worker.until_smaller_than(self.settings.limits.queue_memory << 20)
                with self.metrics.seconds.labels("preprocessing").time():
                    return await self.intake.encode(prompt, files)
        finally:
            self._unprepared -= 1
