"""What scoring costs inside vLLM, on the real SmolVLM-256M: `make bench-vllm`.

All the servers run at once and are asked in turn, so that a drift in the machine's speed reaches them alike.
Finished rounds are kept in the work folder, and a second run goes on from them.
"""

import argparse
import contextlib
import functools
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import timing
from bench.servers import VLLM, Server, checkpoint, request, serving

TOKENS = 64
ROUNDS = {1: 20, 4: 18, 16: 9}  # by the number of clients, each of which sends one request in a round
_ENGINE = (
    "--dtype",
    "float32",
    "--max-model-len",
    "512",
    "--max-num-seqs",
    "16",
    "--skip-mm-profiling",
    "--limit-mm-per-prompt",
    '{"image": 1}',
)
_LENGTH = {"min_tokens": TOKENS}


class Way(NamedTuple):
    """A way to get an answer. The client talks to the first of `servers`, and all of them work on it."""

    servers: list[Server]
    body: dict[str, Any]
    scored: bool


@contextlib.contextmanager
def _ways(model: str) -> Iterator[dict[str, Way]]:
    own = ("uqkernels", "serve", "--model", model, "--replay", "cached", "--no-claims")
    one_tile = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
    with (
        serving(*VLLM, "--model", model, *_ENGINE, *one_tile) as stock,
        serving(*own[:4], "--engine", "vllm", "--no-claims", *_ENGINE) as plugin,
        serving(*own, "--upstream", f"{stock.url}/v1") as proxy,
        serving(*own) as transformers,
    ):
        yield {
            "stock": Way([stock], _LENGTH, False),
            "scored": Way([plugin], _LENGTH, True),
            "unscored": Way([plugin], {**_LENGTH, "uncertainty": False}, False),
            "proxy": Way([proxy, stock], _LENGTH, True),
            "transformers": Way([transformers], {}, True),
        }


def _request(way: Way, model: str, number: int) -> float:
    """The seconds to the first token."""
    return request(way.servers[0], model, TOKENS, number, way.body, way.scored)[0]


def _processes(way: Way) -> list[psutil.Process]:
    roots = [psutil.Process(server.process.pid) for server in way.servers]
    return [own for root in roots for own in (root, *root.children(recursive=True))]


def _round(way: Way, model: str, numbers: range) -> dict[str, float]:
    processes = _processes(way)
    before, start = sum(sum(own.cpu_times()[:2]) for own in processes), time.perf_counter()
    with ThreadPoolExecutor(len(numbers)) as clients:
        first_tokens = list(clients.map(functools.partial(_request, way, model), numbers))
    return {
        "seconds": time.perf_counter() - start,
        "first_token": first_tokens[0],
        "processor_seconds": sum(sum(own.cpu_times()[:2]) for own in processes) - before,
        "private_bytes": sum(own.memory_full_info().uss for own in processes),
    }


def measure(work: Path) -> None:
    model, kept, number = checkpoint(work / "model", TOKENS), work / "rounds.json", 0
    rounds = json.loads(kept.read_text()) if kept.exists() else {str(clients): [] for clients in ROUNDS}
    with _ways(model) as ways:
        for clients, count in ROUNDS.items():
            names = list(ways)[: None if clients == 1 else 3]
            for name in names if clients < 16 else ():  # a warm-up, with one request and with a batch
                _round(ways[name], model, range(number, number := number + min(clients, 2)))
            for turn in range(len(rounds[str(clients)]), count):
                order = names[turn % len(names) :] + names[: turn % len(names)]
                found = {x: _round(ways[x], model, range(number, number := number + clients)) for x in order}
                rounds[str(clients)].append(found)
                kept.write_text(json.dumps(rounds))
    timing.save("vllm", {"rounds": rounds})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the model's copy and the finished rounds")
    measure(parser.parse_args().work)
