"""Redraws the tables of the docs, and the README's chart, from `bench/results/`: `make docs`."""

import collections
import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import claims_tables
from bench.gpu.tables import gpu_host
from bench.markdown import table
from bench.timing import RESULTS
from uqkernels.evaluation.speed.latency import METHODS

DOCS = Path(__file__).parents[1] / "docs"


def _read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _cpu(name: str) -> str:
    return _read(name)["machine"]["cpu_capability"].replace("512", "-512")


def _table(titles: str, rows: Iterable[Sequence[object]]) -> str:
    return table(titles.split(" | "), rows)


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def targets() -> str:
    scoring, beams, rows = _read("scoring"), _read("beams"), []
    for mode, goal in (("exact", 9), ("cached", 35)):
        ratio, share = scoring["times_faster"][mode], scoring["share_of_time"][mode]
        products = share["linear"] + share["linear_token_stats"]
        figure = f"{ratio:.1f}x faster ({scoring['seconds'][mode]:.2f} s)"
        figure += f"; {products:.0%} in linear layers, {share['attention']:.0%} in attention"
        rows.append(
            [
                f"Scoring, {mode}",
                f"The authors' three passes ({scoring['seconds']['authors']:.1f} s)",
                figure,
                _verdict(f"{goal}x", ratio >= goal),
                _cpu("scoring"),
            ]
        )
    for name, goal in (("observed", 1.01), ("unobserved", 1.02)):
        ratio = _read("generation")["time_over_sdpa"][name]
        rows.append(
            [
                f"Generation, {name}",
                "`sdpa`",
                f"{ratio:.3f}x the time",
                _verdict(f"{goal}x", ratio <= goal),
                _cpu("generation"),
            ]
        )
    stock = f"transformers' beam search ({beams['seconds']['transformers']:.0f} s)"
    rows.append(
        [
            "25 beams of 20 tokens",
            stock,
            f"{beams['speedup']:.1f}x faster",
            _verdict("5x", beams["speedup"] >= 5),
            _cpu("beams"),
        ]
    )
    rows.append(
        [
            "Their cache",
            "The same",
            f"{beams['cache_share']:.1%} of the memory",
            _verdict("20%", beams["cache_share"] <= 0.2),
            _cpu("beams"),
        ]
    )
    return _table("Work | Baseline | Measured | Target | CPU", rows)


def _after_the_answer(figures: dict[str, Any]) -> float:
    return sum(figures[phase]["median"] for phase in ("scoring", "helpers") if phase in figures)


def latency() -> str:
    methods = _read("latency")["methods"]

    def row(name: str, x: dict[str, Any]) -> list[str]:
        spreads = [f"{x[part]['median']:.2f} ({x[part]['p95']:.2f})" for part in ("total", "added")]
        phases = [f"{x[phase]['median']:.2f}" if phase in x else "" for phase in ("scoring", "helpers")]
        return [METHODS.get(name, "A plain answer"), *spreads, *phases, f"{x['peak_bytes'] / 2**20:.0f}"]

    def goal(mode: str, target: int) -> list[str]:
        theirs, ours = methods["vl_uncertainty"], methods[mode]
        after = _after_the_answer(theirs) / _after_the_answer(ours)
        bare = theirs["scoring"]["median"] / _after_the_answer(ours)
        # A difference between two requests is noisy. It settles the target only where the direct timing agrees.
        added = [ours["added"][part] for part in ("median", "p95")]
        met = [theirs["added"]["median"] >= target * seconds for seconds in added] + [after >= target]
        verdict = _verdict(f"{target}x", met[0]) if len(set(met)) == 1 else f"{target}x: **not shown**"
        whole = [f"{theirs['added']['median'] / x:.0f}x" if x > 0 else "No time added" for x in added]
        return [METHODS[mode], f"{after:.0f}x", f"{bare:.0f}x", *whole, verdict]

    titles = "Method | Total s (p95) | Added s (p95) | Scoring s | Helper models s | Peak MiB"
    goals = [goal("exact", 50), goal("cached", 100)]
    return "\n\n".join(
        (
            _table(titles, (row(*entry) for entry in methods.items())),
            _table(
                "Method | Work after the answer | The same, without helper models | Added, at our median | "
                "Added, at our p95 | Target for added time",
                goals,
            ),
        )
    )


def memory() -> str:
    peaks = _read("memory")["peak_mebibytes"]

    def row(images: str, plain: float) -> list[object]:
        scored, eager = peaks["scored"][images], peaks["eager"].get(images)
        return [
            images,
            f"{plain:.0f}",
            f"{scored:.0f}",
            f"{scored - plain:+.0f}",
            f"{scored / plain:.2f}x",
            f"{eager:.0f}" if eager else "",
        ]

    titles = "Images | Plain, `sdpa` | Generated and scored | Difference | Ratio | Three eager passes"
    return _table(titles, (row(*entry) for entry in peaks["plain"].items()))


def growth() -> str:
    peaks = _read("memory_growth")["scoring_mebibytes"].items()
    return _table("Images | MiB | MiB an image", ([n, f"{size:.1f}", f"{size / int(n):.2f}"] for n, size in peaks))


def kernels() -> str:
    def row(name: str, case: dict[str, Any]) -> list[str]:
        figure = f"{case['speedup']:.2f}x"
        figure += f", in {case['memory_share']:.1%} of the memory" if "memory_share" in case else ""
        figure += f" (a bare gather: {case['gather_speedup']:.2f}x)" if "gather_speedup" in case else ""
        share = f"{case['bandwidth_share']:.0%}" if "bandwidth_share" in case else ""
        goal = _verdict(f"{case['target_speedup']}x", case["met"]) if "met" in case else ""
        return [name, f"{case['seconds']['ours'] * 1e3:.3g}", case["baseline"], figure, share, goal]

    rows = (row(*entry) for entry in _read("cpu_kernels")["cases"].items())
    return _table("Work | ms | Baseline | Speed-up | Share of bandwidth | Target", rows)


def sweep() -> str:
    groups = collections.defaultdict(list)
    for case in _read("cpu_kernel_sweep")["cases"].values():
        groups[case["op"], case["dtype"]].append(case)

    def span(cases: list[dict[str, Any]], name: str, form: str) -> str:
        values = [case[name] for case in cases if name in case]
        return f"{min(values):{form}} to {max(values):{form}}" if values else ""

    rows = (
        [
            *key,
            ", ".join(sorted({c["baseline"] for c in cases})),
            span(cases, "speedup", ".2f"),
            span(cases, "bandwidth_share", ".0%"),
        ]
        for key, cases in sorted(groups.items())
    )
    return _table("Op | dtype | Fastest baselines | Speed-up | Share of bandwidth", rows)


def serving() -> str:
    found = _read("serving")

    def overhead(title: str, name: str, goal: float) -> list[str]:
        on, off = found["seconds"][name]["scored"], found["seconds"][name]["off"]
        return [title, f"{off:.2f}", f"{on:.2f}", f"{on / off - 1:+.1%}", _verdict(f"{goal:.0%}", on / off <= 1 + goal)]

    costs = [overhead("First token", "first_token", 0.03), overhead("Whole request", "whole", 0.1)]
    load = (
        [clients, title, x["requests"], f"{x['per_second'] * 60:.1f}", f"{x['p50']:.1f}", f"{x['p99']:.1f}"]
        for clients, both in found["load"].items()
        for title, x in (
            ("`uqkernels serve`, scoring", both["uqkernels"]),
            ("`transformers serve`", both["transformers"]),
        )
    )
    first = _table("One client | Scoring off s | Cached replay s | Change | Target", costs)
    return first + "\n\n" + _table("Clients | Server | Requests | Per minute | p50 s | p99 s", load)


def chart() -> str:
    methods = _read("latency")["methods"]
    names = ("exact", "cached", "three_passes", "eigenscore", "semantic_entropy", "vl_uncertainty")
    shown = sorted((_after_the_answer(methods[name]), name) for name in names)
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


def against_release() -> str:
    titles = {
        "exact": "Scoring one answer, exact", "cached": "Scoring one answer, cached",
        "eight_cached": "Eight answers of 2 to 128 tokens, cached", "generation": "Generating 32 tokens, observed",
        "given_answer": "`uq.score`, prefill included", "given_captions": "Eight given captions, prefill included",
        "beams": "25 beams of 10 tokens, prefill included",
    }  # fmt: skip
    rows = []
    for work, times in _read("against_release")["seconds"].items():
        ratios = [other / ours for ours, other in zip(times["ours"], times["other"], strict=True)]
        speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([titles[work], *(f"{statistics.median(times[side]):.3f}" for side in ("other", "ours")), speed])
    return _table("Work | Release 0.1.0, seconds | Now, seconds | Speed-up (lowest to highest)", rows)


_OWN = (latency, targets, against_release, memory, growth, kernels, sweep, serving)
_TABLES: dict[str, Callable[[], str]] = {f.__name__: f for f in (*_OWN, *claims_tables.TABLES, gpu_host)}


def redrawn() -> dict[Path, str]:
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)

    def filled(page: Path) -> str:
        return marked.sub(lambda found: f"<!-- {found[1]} -->\n{_TABLES[found[1]]()}\n<!-- end -->", page.read_text())

    pages = (DOCS / "benchmarks.md", DOCS / "claims-results.md")
    return {**{page: filled(page) for page in pages}, DOCS / "latency.svg": chart()}


if __name__ == "__main__":
    for path, content in redrawn().items():
        path.write_text(content)
