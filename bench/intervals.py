"""A ratio of two timings, with its interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def times(self, digits: int = 2) -> str:
        return f"{self.value:.{digits}f}x ({self.low:.{digits}f} to {self.high:.{digits}f})"

    def change(self) -> str:
        return f"{self.value - 1:+.1%} ({self.low - 1:+.1%} to {self.high - 1:+.1%})"

    def verdict(self, target: float) -> str:
        """Whether the ratio reaches `target`. Only the whole interval can settle that."""
        return "met" if self.low >= target else "**missed**" if self.high < target else "**not shown**"


def ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of the rounds' ratios, and Student's 95% interval for it. No round is left out."""
    logs = [math.log(a / b) for a, b in zip(above, below, strict=True)]
    mean, margin = statistics.fmean(logs), float(stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
