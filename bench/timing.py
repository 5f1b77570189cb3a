"""Interleaved timing, and the files under `bench/results/`. Needs no pytest, so that any script can use it."""

import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from uqkernels.evaluation.speed.timing import machine, now

RESULTS = Path(__file__).parent / "results"


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The time of one call, averaged over `calls` in a row."""
    start = now()
    for _ in range(calls):
        work()
    return (now() - start) / calls


class Race:
    """Contestants timed in turn, so that a drift in the machine's speed reaches them all alike.

    A contestant returns the seconds that it wants counted, usually through `seconds`.
    """

    def __init__(self, contestants: Mapping[str, Callable[[], float]]) -> None:
        self.contestants = contestants
        self.times: dict[str, list[float]] = {name: [] for name in contestants}
        self.rounds = 0

    def warm_up(self) -> None:
        for contestant in self.contestants.values():
            contestant()

    def round(self) -> None:
        names = list(self.contestants)
        for name in names[::-1] if self.rounds % 2 else names:
            self.times[name].append(self.contestants[name]())
        self.rounds += 1

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}


def load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def save(name: str, figures: Mapping[str, Any]) -> None:
    """Replace `bench/results/<name>.json`."""
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": machine(), **figures}, indent=2) + "\n")
