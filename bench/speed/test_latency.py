"""`uqkernels bench` on the real SmolVLM-256M."""

import math
from pathlib import Path

import pytest

from bench import timing
from uqkernels.evaluation.speed import latency
from uqkernels.evaluation.speed.requests import Requests
from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import DEFAULT_MODEL

PHOTO = Path(__file__).parents[2] / "examples" / "photos" / "coffee.png"


def test_latency(benchmark, fused):
    requests = Requests(fused, read_image(PHOTO), "What is in this image?")
    chosen = latency.choose(latency.METHODS)
    figures = benchmark.pedantic(latency.measure, (requests, chosen), {"rounds": 3}, rounds=1)
    check(figures)
    timing.save("latency", {"model": DEFAULT_MODEL, **figures})


def check(figures):
    """The scores that were timed. In a round, every method answers the same request."""
    scores = {name: found["scores"] for name, found in figures["methods"].items() if name != "plain"}
    for name, own in scores.items():
        assert len(own) == figures["rounds"] and None not in own, name
    assert scores["exact"] == pytest.approx(scores["three_passes"], abs=1e-3)
    assert all(map(math.isfinite, scores["cached"])) and scores["cached"] != scores["exact"]
    assert all(value >= 1 for value in scores["perplexity"])
    assert all(-14 <= value < 0 for value in scores["svar"])  # at most all the attention of its 14 layers
    assert all(value > math.log(1e-3) for value in scores["eigenscore"])  # the floor that its ridge sets
    for name in ("semantic_entropy", "vl_uncertainty"):
        assert all(0 <= value <= math.log(5) + 1e-6 for value in scores[name]), name  # five samples
        assert figures["methods"][name]["helpers"]["median"] > 0
