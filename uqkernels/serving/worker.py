"""The one thread that runs the model, and the queue in front of it."""

import asyncio
import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from uqkernels.hf.fuse.requests import same_request
from uqkernels.scoring.fields.shape import Shape
from uqkernels.serving.decoding import Choice
from uqkernels.serving.intake import Conversation
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.options import ScoreOptions

_CLOSING_SECONDS = 0.3  # for the model's thread to end, which it cannot do in the middle of a forward pass


class Mailbox:
    """Carries events from the model's thread to the request's task. An exception is raised where it is received."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, event: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive(self) -> Any:
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event


@dataclass(eq=False, kw_only=True)
class Job:
    mailbox: Mailbox = field(default_factory=Mailbox)
    queued_at: float = field(default_factory=time.perf_counter)
    cancelled: bool = False
    size: int = 0  # the bytes that it holds while it is queued


@dataclass(eq=False)
class ModelCall(Job):
    """Any work that needs the model. Its result is sent to the mailbox."""

    work: Callable[[], Any]


@dataclass(eq=False)
class Generation(Job):
    conversation: Conversation
    choices: list[Choice]
    wanted: ScoreOptions | None  # None for no score
    shape: Shape | None = None  # the JSON that each answer must be
    cached_tokens: int = 0  # of its prompt, whose keys were kept from an earlier request


class Answerer(Protocol):
    @property
    def busy(self) -> bool:
        """Whether any generation that it has started needs another `step`."""

    def takes(self, queued: Sequence[Generation]) -> int:
        """How many of the first of these can start now. It is at least 1 unless it is busy."""

    def start(self, jobs: Sequence[Generation]) -> None: ...

    def step(self) -> None: ...


class Worker:
    """Starts jobs in order, each as soon as there is room for it, between two steps of those that are running."""

    def __init__(self, answerer: Answerer, metrics: Metrics) -> None:
        self._answerer, self._metrics = answerer, metrics
        self._queue: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False
        self._event_loop, self._shrunk = asyncio.get_running_loop(), asyncio.Event()
        self.thread = threading.Thread(target=self._loop, name="uqkernels-model", daemon=True)
        self.thread.start()

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def until_smaller_than(self, size: int) -> None:
        """Waits until the queued jobs hold fewer bytes than `size`."""
        while True:
            self._shrunk.clear()
            with self._changed:
                if sum(job.size for job in self._queue) < size:
                    return
            await self._shrunk.wait()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._queue.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in self._queue:
                self._queue.remove(job)
                self._shrunk.set()

    async def call(self, work: Callable[[], Any], size: int = 0) -> Any:
        self.submit(errand := ModelCall(work, size=size))
        try:
            return await errand.mailbox.receive()
        finally:
            self.cancel(errand)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self.thread.join(_CLOSING_SECONDS)

    def _take(self) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed or self._answerer.busy)
            if self._closed or not self._queue:
                return []
            queued: list[Any] = list(itertools.takewhile(lambda job: isinstance(job, Generation), self._queue))
            jobs = [self._queue.popleft() for _ in range(self._answerer.takes(queued) if queued else 1)]
            if jobs:
                self._event_loop.call_soon_threadsafe(self._shrunk.set)
            return jobs

    def _loop(self) -> None:
        with same_request():  # Nothing else writes to this model's weights.
            while not self._closed:  # no local here, so that an idle worker holds no request's tensors
                self._start(self._take())
                self._answerer.step()

    def _start(self, jobs: list[Any]) -> None:
        for job in jobs:
            self._metrics.seconds.labels("queue").observe(time.perf_counter() - job.queued_at)
        try:
            if jobs and isinstance(jobs[0], ModelCall):
                jobs[0].mailbox.send(jobs[0].work())
            elif jobs:
                self._answerer.start(jobs)
        except Exception as error:
            for job in jobs:
                job.mailbox.send(error)
