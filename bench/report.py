"""Redraws the tables of the docs, and the README's chart, from `bench/results/`: `make docs`."""

import collections
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from bench import claims_tables, speed_tables
from bench.markdown import table
from bench.timing import load as _read
from bench.vllm_tables import vllm_cost
from uqkernels.evaluation.speed.latency import METHODS

DOCS = Path(__file__).parents[1] / "docs"


def _table(titles: str, rows: Iterable[Sequence[object]]) -> str:
    return table(titles.split(" | "), rows)


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def beams() -> str:
    found = _read("beams")
    speed, share = found["speedup"], found["cache_share"]
    rows = [
        ["Time", f"{speed:.1f}x faster than its {found['seconds']['transformers']:.0f} s", _verdict("5x", speed >= 5)],
        ["Cache", f"{share:.1%} of its memory", _verdict("20%", share <= 0.2)],
    ]
    return _table("25 beams of 20 tokens | Against transformers' beam search | Target", rows)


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


def allocator() -> str:
    peaks = _read("memory_allocator")["peak_mebibytes"]
    titles = {"plain": "Plain, `sdpa`", "scored": "Generated and scored", "fused": "The same with `uq.fuse`"}
    columns = (("default", "in_use"), ("default", "resident"), ("returning", "resident"))
    rows = ([title, *(f"{peaks[work][run][name]:.0f}" for run, name in columns)] for work, title in titles.items())
    return _table("Ten images, 8 layers | Allocated | Resident | Resident, with freed blocks returned", rows)


def growth() -> str:
    peaks = _read("memory_growth")["scoring_mebibytes"].items()
    return _table("Images | MiB | MiB an image", ([n, f"{size:.1f}", f"{size / int(n):.2f}"] for n, size in peaks))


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
    shown = sorted((statistics.median(speed_tables.after_the_answer(methods[name])), name) for name in names)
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
    return _table("Work | Release 0.1.0, seconds | Packed, seconds | Speed-up (lowest to highest)", rows)


_OWN = (beams, against_release, memory, allocator, growth, sweep, serving)
_TABLES: dict[str, Callable[[], str]] = {
    f.__name__: f for f in (*_OWN, vllm_cost, *speed_tables.TABLES, *claims_tables.TABLES)
}


def redrawn() -> dict[Path, str]:
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)

    def filled(page: Path) -> str:
        return marked.sub(lambda found: f"<!-- {found[1]} -->\n{_TABLES[found[1]]()}\n<!-- end -->", page.read_text())

    pages = (DOCS / "benchmarks.md", DOCS / "claims-results.md", DOCS / "vllm.md")
    return {**{page: filled(page) for page in pages}, DOCS / "latency.svg": chart()}


if __name__ == "__main__":
    for path, content in redrawn().items():
        path.write_text(content)
