"""What scoring costs inside vLLM, on the real SmolVLM-256M: `make bench-vllm`.

Stock vLLM and ours run at once and are asked in turn, so that a drift in the machine's speed reaches them alike.
Finished rounds are kept in the work folder, and a second run goes on from them.
"""

import argparse
import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench import timing
from bench.servers import VLLM, Server, checkpoint, request, serving

TOKENS = 64
ROUNDS = {1: 6, 4: 4, 16: 3}  # by the number of clients, each of which sends one request in a round
_ENGINE = (
    "--dtype", "float32", "--max-model-len", "512", "--max-num-seqs", "16", "--skip-mm-profiling",
    "--limit-mm-per-prompt", '{"image": 1}', "--mm-processor-kwargs", '{"do_image_splitting": false}',
)  # fmt: skip


class Way(NamedTuple):
    """A way to get an answer."""

    server: Server
    uncertainty: dict[str, Any] | None


@contextlib.contextmanager
def started(model: str) -> Iterator[dict[str, Way]]:
    with (
        serving(*VLLM, "--model", model, *_ENGINE) as stock,
        serving("uqkernels", "serve", "--engine", "vllm", "--model", model, *_ENGINE) as ours,
    ):
        yield {"stock": Way(stock, None), "vauq": Way(ours, {"claims": False}), "claims": Way(ours, {"claims": True})}


def _round(way: Way, model: str, numbers: list[int]) -> float:
    """The seconds until every client has its answer, and its score if it wants one."""
    body = {"min_tokens": TOKENS, **({"uncertainty": way.uncertainty} if way.uncertainty else {})}
    start = time.perf_counter()
    with ThreadPoolExecutor(len(numbers)) as clients:
        list(
            clients.map(lambda number: request(way.server, model, TOKENS, number, body, "uncertainty" in body), numbers)
        )
    return time.perf_counter() - start


def measure(ways: dict[str, Way], model: str, kept: Path) -> None:
    rounds = json.loads(kept.read_text()) if kept.exists() else {str(clients): [] for clients in ROUNDS}
    names, numbers = list(ways), itertools.count()
    for name in ("stock", "claims"):  # a warm-up of each server
        _round(ways[name], model, [next(numbers)])
    for clients, count in ROUNDS.items():
        for turn in range(len(rounds[str(clients)]), count):
            order = names[turn % len(names) :] + names[: turn % len(names)]
            found = {name: _round(ways[name], model, list(itertools.islice(numbers, clients))) for name in order}
            rounds[str(clients)].append(found)
            kept.write_text(json.dumps(rounds))
    timing.save("vllm", {"seconds": rounds})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the model's copy and the finished rounds")
    work = parser.parse_args().work
    with started(folder := checkpoint(work / "model", TOKENS)) as running:
        measure(running, folder, work / "seconds.json")
