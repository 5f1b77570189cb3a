"""Connecting to Ray, or starting it. Import this before Ray itself."""

import contextlib
import logging
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from uqkernels.errors import InputError

# Ray reads the second of these when it is imported. Despite its name, it keeps Ray on loopback on Linux too.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _start_local(stack: contextlib.ExitStack) -> None:
    """A Ray that talks to nothing beyond this machine.

    Even with its usage statistics off, Ray asks the clouds' metadata services where it runs, unless it finds a
    cluster file in the home folder. So it starts in a home of its own, and its workers get the real one back.
    """
    home = stack.enter_context(tempfile.TemporaryDirectory())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": {"HOME": str(Path.home())}}
    # Ray's own access token would be written into that home, where the workers would not look.
    stack.enter_context(mock.patch.dict(os.environ, _PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32)))
    with mock.patch.dict(os.environ, HOME=home):
        import ray

        ray.init(
            "local", include_dashboard=False, runtime_env=workers, logging_level=logging.ERROR, log_to_driver=False
        )


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module. With the address "local", a new Ray lives as long as the block."""
    with contextlib.ExitStack() as stack:
        try:
            if address == "local":
                _start_local(stack)
            import ray

            if address != "local":
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ModuleNotFoundError:
            raise InputError('--ray needs the ray extra: pip install ".[ray]" in a clone') from None
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address}: {error}") from None
        stack.callback(ray.shutdown)
        yield ray


def resources(ray: Any, workers: int, device: str | None) -> dict[str, Any]:
    """For each of `workers` copies of a model: its share of the GPUs if there are any, and otherwise of the CPUs.

    A copy cannot span two GPUs or two nodes. So its share is the largest with which all the copies can be placed.
    """
    if (gpus := ray.cluster_resources().get("GPU")) and device != "cpu":
        return {"num_gpus": 10_000 // math.ceil(workers / gpus) / 10_000, "num_cpus": 0}  # Ray counts in 10,000ths
    nodes = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
    shares = sorted((cores / copies for cores in nodes for copies in range(1, workers + 1)), reverse=True)
    share = min(shares[workers - 1], *nodes)
    return {"num_cpus": int(share) or int(share * 100) / 100}
