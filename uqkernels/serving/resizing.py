"""Finds out whether the upstream resizes images as we do, where an answer's own log-probabilities cannot show it.

On a photo, another way of resizing moves them no more than rounding in 16 bits does. On a wide picture of small print
it moves them several times as much, so we ask the upstream about one. To learn what rounding alone does to this model,
we score its answer twice: the second time on a copy of the picture that differs too little to matter.
"""

import asyncio
import logging
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw

QUESTION, ANSWER_TOKENS = "Describe this image in detail.", 48
WARNING = (
    "on a test picture, the upstream's log-probabilities differ from ours by more than rounding: it resized the image "
    "differently, or has another prompt or weights, so this score describes another input"
)
_TIMES_THE_ROUNDING, _LEAST_GAP = 2.5, 0.005
_SECONDS_TO_RETRY = 30
_SECONDS_VALID = 600  # the upstream may be started again with other settings


def pictures() -> tuple[Image.Image, Image.Image]:
    """The test picture, and a copy in which one pixel in twenty is one level off."""
    picture, generator = Image.new("RGB", (1536, 384), "white"), random.Random(0)
    for top in range(0, 364, 26):
        numbers = " ".join(str(generator.randrange(10**5)) for _ in range(30))
        ImageDraw.Draw(picture).text((4, top), numbers, fill="black", font_size=20)
    pixels = np.asarray(picture)
    return picture, Image.fromarray(pixels ^ (np.random.default_rng(0).random(pixels.shape) < 0.05))


def differs(from_upstream: Sequence[float], from_the_copy: Sequence[float]) -> bool:
    """Each has, for each token, how far our log-probability on the test picture is from that other one."""
    limit = max(_TIMES_THE_ROUNDING * statistics.fmean(from_the_copy), _LEAST_GAP)
    return statistics.fmean(from_upstream) > limit


class ResizingCheck:
    """Remembers what `test`, which takes the model's name, has found. Only the first requests wait for it."""

    def __init__(self, test: Callable[[str | None], Awaitable[bool]]) -> None:
        self._test, self._until = test, 0.0
        self._found: bool | None = None
        self._running: asyncio.Task[None] | None = None

    async def _run(self, model: str | None) -> None:
        try:
            self._found, self._until = await self._test(model), time.monotonic() + _SECONDS_VALID
        except Exception as error:
            self._until = time.monotonic() + _SECONDS_TO_RETRY
            logging.getLogger("uqkernels").warning("the upstream's resizing could not be tested: %r", error)

    async def warnings(self, model: str | None) -> list[str]:
        if time.monotonic() > self._until and (self._running is None or self._running.done()):
            self._running = asyncio.create_task(self._run(model))
        if self._found is None and self._running is not None:
            await asyncio.shield(self._running)
        if self._found is None:
            return ["whether the upstream resizes images as we do could not be tested"]
        return [WARNING] if self._found else []
