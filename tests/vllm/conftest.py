"""These tests need vLLM, which `make test-vllm` installs in an environment of its own."""

import functools
import importlib.util
import os

import pytest

from tests.vllm import checkpoints, servers

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(servers.ENVIRONMENT)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a family's name to its folder."""
    return functools.cache(lambda family: checkpoints.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def stock_llava(checkpoint):
    """vLLM's server with none of our plugins."""
    with servers.serving(servers.STOCK, checkpoint("llava"), *servers.SMALL) as server:
        yield server
