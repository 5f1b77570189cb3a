"""Prometheus metrics. Our own server has a registry for each app."""

import logging
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from uqkernels.serving.uncertainty import SCORES, Uncertainty

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_SCORES = (-2, -1, -0.5, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.5, 2, 3, 5)
_DOUBTS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)


class ScoreMetrics:
    """What the answers scored, on any engine. A shift in these shows that the traffic or the model has changed."""

    def __init__(self, registry: CollectorRegistry) -> None:
        own: dict[str, Any] = {"namespace": "uqkernels", "registry": registry}
        self._scores = Histogram("score", "The scores of the answers", ["score"], buckets=_SCORES, **own)
        self._doubt = Histogram("doubt", "The doubt of the answers that have claims", buckets=_DOUBTS, **own)
        self._flagged = Counter("flagged_answers", "Answers that have a doubtful claim", **own)
        self._claims = Counter("claims", "Claims, by kind and verdict", ["kind", "doubtful"], **own)
        self._abstained = Counter("abstentions", "Answers that were withheld", **own)
        self._unscored = Counter("scoring_failures", "Answers that went out with a null score", **own)

    def count(self, found: Uncertainty) -> Uncertainty:
        """Returns `found`."""
        for name in (*SCORES, "risk"):
            if found.get(name) is not None:
                self._scores.labels(name).observe(found[name])
        if found.get("doubt") is not None:
            self._doubt.observe(found["doubt"])
            self._flagged.inc(any(claim["doubtful"] for claim in found["claims"]))
            for claim in found["claims"]:
                self._claims.labels(claim["kind"], str(claim["doubtful"]).lower()).inc()
        self._abstained.inc(bool(found.get("abstained")))
        self._unscored.inc("error" in found)
        return found


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "uqkernels", "registry": self.registry}
        self.requests = Counter("requests", "Requests by status; 499 is a client that left", ["status"], **own)
        self.seconds = Histogram("phase_seconds", "Latency by phase", ["phase"], buckets=_SECONDS, **own)
        self.scores = ScoreMetrics(self.registry)
        self.batch_size = Histogram("batch_size", "Sequences in a step", buckets=(1, 2, 4, 8, 16, 32, 64), **own)
        self.tokens = Counter("generated_tokens", "Tokens generated", **own)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens whose keys were reused", **own)
        self._fallbacks = Counter("loop_failures", "Requests that went on alone after the decode loop failed", **own)
        self.held = Gauge("requests_held", "Requests that are being received, queued or answered", **own)
        self.queue_depth = Gauge("queue_depth", "Jobs that wait for the model", **own)
        self.feature_hits = Gauge("feature_cache_hits", "Images whose vision features were reused", **own)

    def left_the_loop(self, error: Exception) -> None:
        self._fallbacks.inc()
        logging.getLogger("uqkernels").warning("a request goes on outside the decode loop, after %r", error)
