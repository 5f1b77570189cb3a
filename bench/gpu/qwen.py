"""The measurements of `answers.py`, at Qwen2.5-VL-7B's shape."""

from bench.gpu.answers import of_model
from bench.gpu.models import Qwen
from bench.gpu.rig import Measurements, Rig


def measurements(rig: Rig) -> Measurements:
    yield from of_model(Qwen(rig), rig.pick(32, 2))
