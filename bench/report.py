"""Redraws every table of figures, and the README's chart, from `bench/results/`: `make docs`."""

from pathlib import Path

from bench.claims import tables as claims
from bench.markdown import fill
from bench.speed import tables as speed
from bench.tlc import tables as tlc
from bench.vauq import tables as vauq
from bench.vllm_tables import vllm_cost

ROOT = Path(__file__).parents[1]


def redrawn() -> dict[Path, str]:
    drawn = {draw.__name__: draw() for draw in (vllm_cost, *speed.TABLES, *claims.TABLES)}
    pages = dict.fromkeys(
        (
            "docs/benchmarks.md",
            "docs/claims-results.md",
            "docs/vllm.md",
            "bench/speed/README.md",
            "bench/claims/README.md",
        ),
        drawn,
    )
    pages |= {"bench/vauq/README.md": vauq.tables(), "bench/tlc/README.md": tlc.tables()}
    return {ROOT / page: fill(ROOT / page, own) for page, own in pages.items()} | {
        ROOT / "docs/latency.svg": speed.chart()
    }


if __name__ == "__main__":
    for path, content in redrawn().items():
        path.write_text(content)
