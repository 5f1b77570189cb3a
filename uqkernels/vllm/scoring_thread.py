"""The thread on which answers are scored, so that the engine's own thread neither waits for a pass nor reads text."""

import collections
import queue
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from uqkernels.errors import UnsupportedError
from uqkernels.vllm.job_scorer import JobScorer
from uqkernels.vllm.jobs import Job, Result, reason
from uqkernels.vllm.side_pass import PassOutcome, PassValues, SidePass

# Each operator lets go of the interpreter's lock, and by default waits up to 5 ms to get it back from a busy thread.
_SWITCH_SECONDS = 1e-4


class ScoringThread:
    """Scores one batch of jobs at a time. All the public methods are for the engine's thread.

    After `start`, the engine takes each pass that scoring needs from `next_pass`, has the workers launch it, and
    gives their outcome to `launched`. In the end `take_results` has the batch's results.
    """

    def __init__(self, vllm_config: Any) -> None:
        self.scorer = JobScorer(self._run_passes, vllm_config)
        self.jobs: dict[str, Job] = {}  # the batch, until its results are taken
        self._batches: queue.SimpleQueue[dict[str, Job] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[PassOutcome | None] = queue.SimpleQueue()
        self._news = threading.Condition()  # of the next two
        self._passes: collections.deque[SidePass] = collections.deque()
        self._results: dict[str, Result] = {}
        self._taken = 0  # the passes that the engine has taken, and whose outcome it has yet to give
        threading.Thread(target=self._work, name="uqkernels-scoring", daemon=True).start()

    def start(self, jobs: dict[str, Job]) -> None:
        self.jobs = jobs
        self._batches.put(jobs)

    def next_pass(self, timeout: float | None) -> SidePass | None:
        """Waits up to `timeout` seconds for a pass or for the results, unless scoring is waiting for the engine."""
        with self._news:
            if self.jobs and not self._taken:
                self._news.wait_for(lambda: self._passes or self._results, timeout)
            self._taken += bool(self._passes)
            return self._passes.popleft() if self._passes else None

    def launched(self, outcome: PassOutcome) -> None:
        self._taken -= 1
        self._outcomes.put(outcome)

    def take_results(self) -> dict[str, Result]:
        with self._news:
            results, self._results = self._results, {}
        if results:
            self.jobs = {}
        return results

    def stop(self) -> None:
        self._batches.put(None)
        self._outcomes.put(None)

    def _work(self) -> None:
        for jobs in iter(self._batches.get, None):
            usual = sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                with torch.inference_mode():
                    results = self.scorer.score(list(jobs.values()))
            except Exception as error:  # the requests would otherwise wait for ever
                results = [{"error": reason(error)}] * len(jobs)
            sys.setswitchinterval(usual)
            with self._news:
                self._results = dict(zip(jobs, results, strict=True))
                self._news.notify()

    def _run_passes(self, passes: Sequence[SidePass]) -> list[PassValues]:
        with self._news:
            self._passes += passes
            self._news.notify()
        # All the outcomes are taken before any error is raised, or the rest would pass for those of the next call.
        outcomes = [self._next_outcome() for _ in passes]
        return [outcome.wait() for outcome in outcomes]

    def _next_outcome(self) -> PassOutcome:
        if (outcome := self._outcomes.get()) is None:
            self._outcomes.put(None)
            raise UnsupportedError("the engine has shut down")
        return outcome
