"""Prometheus metrics, in a registry for each app."""

import logging
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_SCORES = (-2, -1, -0.5, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.5, 2, 3, 5)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "uqkernels", "registry": self.registry}
        self.requests = Counter("requests", "Requests by status; 499 is a client that left", ["status"], **own)
        self.seconds = Histogram("phase_seconds", "Latency by phase", ["phase"], buckets=_SECONDS, **own)
        self.scores = Histogram("score", "The scores of the answers", ["score"], buckets=_SCORES, **own)
        self.batch_size = Histogram("batch_size", "Sequences in a step", buckets=(1, 2, 4, 8, 16, 32, 64), **own)
        self.tokens = Counter("generated_tokens", "Tokens generated", **own)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens whose keys were reused", **own)
        self._fallbacks = Counter("loop_failures", "Requests that went on alone after the decode loop failed", **own)
        self.unscored = Counter("scoring_failures", "Answers that went out with a null score", **own)
        self.held = Gauge("requests_held", "Requests that are being received, queued or answered", **own)
        self.queue_depth = Gauge("queue_depth", "Jobs that wait for the model", **own)
        self.feature_hits = Gauge("feature_cache_hits", "Images whose vision features were reused", **own)

    def left_the_loop(self, error: Exception) -> None:
        self._fallbacks.inc()
        logging.getLogger("uqkernels").warning("a request goes on outside the decode loop, after %r", error)
