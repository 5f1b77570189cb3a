"""The eager measurement of `scoring.py`, at Qwen2.5-VL-7B's shape."""

from functools import partial

from bench.gpu.models import Qwen
from bench.gpu.rig import Measurements, Rig
from bench.gpu.scoring import eager


def measurements(rig: Rig) -> Measurements:
    yield "eager", partial(eager, Qwen(rig), rig.pick(32, 2))
