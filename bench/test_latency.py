"""`uqkernels bench` on the real SmolVLM-256M."""

from pathlib import Path

from bench import timing
from uqkernels.evaluation.speed import latency
from uqkernels.hf.models.loading import DEFAULT_MODEL, load
from uqkernels.images import read_image

PHOTO = Path(__file__).parents[1] / "examples" / "photos" / "coffee.png"


def test_latency(benchmark):
    requests = latency.PhotoRequests(load(device="cpu"), read_image(PHOTO), "What is in this image?")
    requests.load_helpers(list(latency.METHODS))
    figures = benchmark.pedantic(latency.measure, (requests, list(latency.METHODS)), {"rounds": 3}, rounds=1)
    timing.save("latency", {"model": DEFAULT_MODEL, **figures})
