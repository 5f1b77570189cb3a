"""The tables of docs/benchmarks.md that give a ratio with its interval."""

import statistics
from typing import Any

from bench.intervals import Ratio, ratio
from bench.markdown import table
from bench.timing import load
from uqkernels.evaluation.speed.latency import METHODS


def _goal(found: Ratio, target: float) -> str:
    return f"{target:g}x: {found.verdict(target)}"


def _shares(profile: dict[str, float], seconds: float) -> list[str]:
    """The share of the hardware's limit, and the share of the time that is in neither products nor attention."""
    outside = 1 - (profile["products"] + profile["attention"]) / profile["all"]
    return [f"{profile['floor'] / seconds:.0%}", f"{outside:.0%}"]


def targets() -> str:
    def row(work: str, baseline: str, theirs: list[float], ours: list[float], profile: Any, goal: float) -> list[str]:
        found, (before, after) = ratio(theirs, ours), map(statistics.median, (theirs, ours))
        times = [f"{baseline}, {before:.3g} s", f"{after:.3g} s"]
        return [work, *times, found.times(2 if found.value < 5 else 1), _goal(found, goal), *_shares(profile, after)]

    def both(found: Any, theirs: str, ours: str) -> list[Any]:
        return [found["seconds"][theirs], found["seconds"][ours], found.get("profile") or found["profiles"][ours]]

    answer, step, scoring = map(load, ("answer", "decode_step", "scoring"))
    rows = [
        row(f"A scored {answer['tokens']}-token answer", "`sdpa`, unscored", *both(answer, "stock", "ours"), 1.5),
        row("Its decode step", "`sdpa`", *both(step, "unfused, sdpa", "fused, loop"), 2.2),
        row("Scoring LLaVA, exact", "Three passes", *both(scoring, "authors", "exact"), 8),
        row("Scoring LLaVA, cached", "Three passes", *both(scoring, "authors", "cached"), 35),
    ]
    titles = ["Work", "Baseline", "Ours", "Speed-up", "Target", "Share of the limit", "Outside products and attention"]
    return table(titles, rows)


def limits() -> str:
    found = load("answer")["limits"]
    rates = [f"{found['flops'] / 1e9:.0f} GFLOP/s", f"{found['bytes'] / 1e9:.1f} GB/s"]
    return table(["Float32 multiply-adds in registers", "Reading cold memory"], [rates])


def observation() -> str:
    seconds = load("decode_step")["seconds"]

    def row(title: str, kind: str) -> list[str]:
        sdpa, unobserved, observed, loop = own = [seconds[f"{kind}, {way}"] for way in ways]
        medians = [f"{statistics.median(times) * 1e3:.1f}" for times in own]
        return [title, *medians, ratio(observed, unobserved).change(), ratio(sdpa, loop).times()]

    ways, read = ("sdpa", "unobserved", "observed", "loop"), ratio(seconds["read"], seconds["fused, loop"])
    titles = ["Layers", "`sdpa`, ms", "Our backend, ms", "Observed, ms", "The loop, ms", "Cost of observing"]
    rows = table([*titles, "The loop against `sdpa`"], [row("Stock", "unfused"), row("Fused", "fused")])
    floor = statistics.median(seconds["read"]) * 1e3
    return (
        f"{rows}\n\nPyTorch's `sum` reads as many bytes as the 16-bit weights in {floor:.1f} ms. "
        + "A fused step on the loop runs at {:.0%} ({:.0%} to {:.0%}) of that speed.".format(*read)
    )


def after_the_answer(figures: dict[str, Any], phases: tuple[str, ...] = ("scoring", "helpers")) -> list[float]:
    """One method's seconds in each round."""
    return [sum(seconds.get(phase, 0.0) for phase in phases) for seconds in figures["round_phases"]]


def latency() -> str:
    methods = load("latency")["methods"]

    def row(name: str, x: dict[str, Any]) -> list[str]:
        phases = [f"{x[phase]['median']:.2f}" if phase in x else "" for phase in ("total", "scoring", "helpers")]
        return [METHODS.get(name, "A plain answer"), *phases, f"{x['peak_bytes'] / 2**20:.0f}"]

    def gain(mode: str, target: float | None) -> list[str]:
        theirs, ours = methods["vl_uncertainty"], after_the_answer(methods[mode])
        whole, bare = ratio(after_the_answer(theirs), ours), ratio(after_the_answer(theirs, ("scoring",)), ours)
        return [METHODS[mode], whole.times(0), bare.times(0), _goal(whole, target) if target else ""]

    titles = ["Method", "Whole request s", "Scoring s", "Helper models s", "Peak MiB"]
    times = table(titles, (row(*entry) for entry in methods.items()))
    titles = ["Method", "Work after the answer", "The same, without helper models", "Target"]
    return times + "\n\n" + table(titles, [gain("exact", None), gain("cached", 200)])


def kernels() -> str:
    def row(name: str, case: dict[str, Any]) -> list[str]:
        seconds, speedup = case["seconds"]["ours"], Ratio(case["speedup"], *case["speedup_interval"])
        figure = speedup.times()
        if peaks := case.get("peak_bytes"):
            figure += f"; {peaks['ours'] / 2**20:.0f} MiB against {peaks[case['baseline']] / 2**20:.0f}"
        figure += f"; a bare gather, {case['gather_speedup']:.2f}x" if "gather_speedup" in case else ""
        goals, read = [_goal(speedup, case["target_speedup"])] if "target_speedup" in case else [], ""
        if "bandwidth_share" in case:
            share = Ratio(case["bandwidth_share"], *case["share_interval"])
            read = "{:.0%} ({:.0%} to {:.0%})".format(*share)
            if "target_share" in case:
                goals.append(f"{case['target_share']:.0%} of a read: {share.verdict(case['target_share'])}")
        limit = f"{case['floor_seconds'] / seconds:.0%}" if "floor_seconds" in case else ""
        return [name, f"{seconds * 1e3:.3g}", case["baseline"], figure, read, limit, "; ".join(goals)]

    titles = ["Work", "ms", "Baseline", "Speed-up", "Share of a plain read", "Share of the limit", "Target"]
    return table(titles, (row(*entry) for entry in load("cpu_kernels")["cases"].items()))


TABLES = (targets, limits, observation, latency, kernels)
