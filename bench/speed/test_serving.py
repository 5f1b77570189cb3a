"""`uqkernels serve` on the real SmolVLM-256M, with a new image in every request, beside `transformers serve`."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

from bench import servers, timing

TOKENS, ROUNDS = 32, 5
STOCK = ("transformers.cli.transformers", "serve")
REQUESTS = {4: 8, 16: 16}  # by the number of clients


def test_serving(tmp_path):
    model, numbers = servers.checkpoint(tmp_path, TOKENS), itertools.count()
    with (
        servers.serving("uqkernels", "serve", "--model", model, "--replay", "cached") as ours,
        servers.serving(*STOCK, model, "--device", "cpu", "--dtype", "float32") as theirs,
    ):
        ways = {
            "transformers": (theirs, {}, False),
            "off": (ours, {"uncertainty": False}, False),
            "vauq": (ours, {"uncertainty": {"claims": False}}, True),
            "claims": (ours, {}, True),
        }

        def ask(way):
            return servers.request(ways[way][0], model, TOKENS, next(numbers), *ways[way][1:])[1]

        def under_load(way, clients):
            with ThreadPoolExecutor(clients) as pool:
                seconds = timing.seconds(lambda: list(pool.map(ask, [way] * REQUESTS[clients])))
            return REQUESTS[clients] / seconds

        alone = timing.Race({way: functools.partial(ask, way) for way in ways})
        alone.warm_up()
        for _ in range(ROUNDS):
            alone.round()
        load = {way: {clients: under_load(way, clients) for clients in REQUESTS} for way in ways if way != "off"}
    timing.save("serving", {"seconds": alone.times, "per_second": load})
