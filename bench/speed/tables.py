"""The tables of docs/benchmarks.md and of this folder's README, and the chart, from `bench/results/`."""

import collections
import math
import statistics
from typing import Any

from bench.intervals import Ratio, ratio
from bench.markdown import table
from bench.timing import load
from uqkernels.evaluation.speed.latency import METHODS


def answers() -> str:
    def row(work: str, baseline: str, found: Any, theirs: str, ours: str) -> list[str]:
        before, after = (statistics.median(found["seconds"][name]) for name in (theirs, ours))
        floor = (found.get("profile") or found["profiles"][ours])["floor"]
        gain = ratio(found["seconds"][theirs], found["seconds"][ours]).times(1)
        return [work, f"{baseline}, {before:.3g} s", f"{after:.3g} s", gain, f"{floor / after:.0%}"]

    answer, step, scoring = map(load, ("answer", "decode_step", "scoring"))
    rows = [
        row(f"A scored {answer['tokens']}-token answer", "`sdpa`, unscored", answer, "stock", "ours"),
        row("Its decode step", "`sdpa`", step, "unfused, sdpa", "fused, loop"),
        row("Scoring LLaVA, exact", "Three passes", scoring, "authors", "exact"),
        row("Scoring LLaVA, cached", "Three passes", scoring, "authors", "cached"),
    ]
    return table(["Work", "Baseline", "Ours", "Speed-up", "Share of the limit"], rows)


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
        is_costly = name in ("three_passes", "eigenscore", "semantic_entropy", "vl_uncertainty")
        cost = ratio(after_the_answer(x), after_the_answer(methods["exact"])).times(0) if is_costly else ""
        return [METHODS.get(name, "A plain answer"), *phases, cost, f"{x['peak_bytes'] / 2**20:.0f}"]

    titles = ["Method", "Whole request, s", "Scoring, s", "Helper models, s", "Against the exact replay", "Peak MiB"]
    return table(titles, (row(*entry) for entry in methods.items()))


def serving() -> str:
    found = load("serving")
    titles = {
        "transformers": "`transformers serve`",
        "off": "Ours, unscored",
        "vauq": "Ours, VAUQ",
        "claims": "Ours, claims",
    }

    def row(way: str) -> list[str]:
        seconds, rates = found["seconds"][way], found["per_second"].get(way, {})
        change = "" if way == "off" else ratio(seconds, found["seconds"]["off"]).change()
        loads = (f"{60 * rates[clients]:.0f}" if rates else "" for clients in ("4", "16"))
        return [titles[way], f"{statistics.median(seconds):.2f}", change, *loads]

    headings = ["Server", "One client, s", "Against ours, unscored", "Requests a minute, 4 clients", "16 clients"]
    return table(headings, map(row, titles))


def beams() -> str:
    found = load("beams")
    seconds, share = found["seconds"], found["cache_share"]
    times = "{uqkernels:.1f} s, where transformers' takes {transformers:.0f} s".format(**seconds)
    return f"Our search takes {times}, and holds {share:.0%} as much cache."


def memory() -> str:
    peaks = load("memory")["peak_mebibytes"]
    titles = {
        "plain": "`sdpa`, unscored",
        "scored": "Scored",
        "fused": "Scored and fused",
        "eager": "Three eager passes",
    }

    def cell(peak: dict[str, float] | None) -> str:
        return f"{peak['in_use']:.0f} ({peak['resident']:.0f})" if peak else ""

    rows = ([title, cell(peaks[work]["1"]), cell(peaks[work].get("10"))] for work, title in titles.items())
    return table(["Peak MiB allocated (resident)", "One image", "Ten images"], rows)


def kernels() -> str:
    groups = collections.defaultdict(list)
    for case in load("cpu_kernels")["cases"].values():
        groups[case["op"], case["dtype"]].append(case)

    def row(op: str, dtype: str) -> list[object]:
        cases = sorted(groups[op, dtype], key=lambda case: case["speedup"])
        ends = (Ratio(case["speedup"], *case["speedup_interval"]).times() for case in (cases[0], cases[-1]))
        shares = [case["bandwidth_share"] for case in cases if "bandwidth_share" in case]
        read = f"{min(shares):.0%} to {max(shares):.0%}" if shares else ""
        return [op, dtype, len(cases), ", ".join(sorted({case["baseline"] for case in cases})), *ends, read]

    titles = ["Op", "dtype", "Cases", "Baselines", "Lowest speed-up", "Highest", "Share of a plain read"]
    return table(titles, (row(*key) for key in sorted(groups)))


def chart() -> str:
    methods = load("latency")["methods"]
    names = ("exact", "cached", "three_passes", "eigenscore", "semantic_entropy", "vl_uncertainty")
    shown = sorted((statistics.median(after_the_answer(methods[name])), name) for name in names)
    left, width, height = 240, 400, 46 + 26 * len(shown)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif">',
        "<style>text { font-size: 13px }</style>",
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Seconds to score a 32-token answer (SmolVLM-256M, CPU)</text>',
    ]
    for row, (seconds, name) in enumerate(shown):
        y, length = 38 + 26 * row, math.ceil(width * seconds / shown[-1][0])
        colour = "#1f6fd0" if name in ("exact", "cached") else "#9aa3ad"
        lines += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{METHODS[name]}</text>',
            f'<rect x="{left}" y="{y}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{left + length + 6}" y="{y + 14}">{seconds:.2f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


TABLES = (answers, observation, latency, serving, beams, memory, kernels)
