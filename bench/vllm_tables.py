"""The table of `docs/vllm.md`, from the rounds that `vllm_measure.py` has stored."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from bench.markdown import table
from bench.timing import RESULTS

_Rounds = Sequence[dict[str, Any]]


def _values(rounds: _Rounds, way: str, name: str) -> np.ndarray:
    return np.array([own[way][name] for own in rounds])


def _mean(values: np.ndarray) -> np.ndarray:
    """The mean, and the ends of its 95% interval."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return values.mean() + np.array([0, -half, half])


def _ratio(rounds: _Rounds, above: str, below: str, name: str = "seconds") -> np.ndarray:
    return np.exp(_mean(np.log(_values(rounds, above, name) / _values(rounds, below, name))))


def _row(work: str, baseline: str, shares: np.ndarray, bound: str, target: float, unit: str = "") -> list[str]:
    """`bound` is "At least" or "At most". A target that lies inside the interval is not shown to be met."""
    at, low, high = 100 * shares
    holds = shares >= target if bound == "At least" else shares <= target
    verdict = "met" if holds.all() else "not shown" if holds[0] else "**missed**"
    return [work, baseline, f"{at:.1f}% ({low:.1f} to {high:.1f}){unit}", f"{bound} {target:.0%}: {verdict}"]


def _throughput(rounds: dict[str, _Rounds], way: str, target: float) -> list[list[str]]:
    rows = []
    for clients, own in rounds.items():
        per_minute, share = 60 * int(clients) / _values(own, "stock", "seconds").mean(), _ratio(own, "stock", way)
        work = f"Throughput, {'all' if way == 'scored' else 'none'} scored, {clients} at once, {len(own)} rounds"
        rows.append(_row(work, f"Stock vLLM, {per_minute:.1f} a minute", share, "At least", target))
    return rows


def _against_itself(rounds: dict[str, _Rounds]) -> list[list[str]]:
    baseline = "The same server, unscored"
    return [
        _row(
            f"Throughput, all scored, {clients} at once", baseline, _ratio(own, "unscored", "scored"), "At least", 0.88
        )
        for clients, own in rounds.items()
    ]


def _added(alone: _Rounds, work: str, name: str, scale: float, unit: str) -> list[str]:
    ours, proxy = ((_values(alone, way, name) - _values(alone, "stock", name)) * scale for way in ("scored", "proxy"))
    share = _mean(ours) / proxy.mean()
    baseline = f"The proxy adds {proxy.mean():.2f} {unit}"
    return _row(work, baseline, share, "At most", 0.2, f", or {ours.mean():.2f} {unit}")


def vllm_cost() -> str:
    rounds = json.loads((RESULTS / "vllm.json").read_text())["rounds"]
    alone = rounds["1"]
    first, own = _ratio(alone, "scored", "stock", "first_token"), _ratio(alone, "stock", "transformers")
    stock_first = f"Stock vLLM, {_values(alone, 'stock', 'first_token').mean():.2f} s"
    rows = [
        *_throughput(rounds, "scored", 0.88),
        *_throughput(rounds, "unscored", 0.97),
        *_against_itself(rounds),
        _row("Time to the first token, scored", stock_first, first, "At most", 1.03),
        _added(alone, "Added memory", "private_bytes", 1e-9, "GB"),
        _added(alone, "Added processor time a request", "processor_seconds", 1, "s"),
        _row("Throughput of our own server, scored, 1 at once", "Stock vLLM", own, "At least", 1),
    ]
    return table(["Work", "Baseline", "Share of the baseline", "Target"], rows)
