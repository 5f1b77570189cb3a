"""Only the model's thread keeps a team of OpenMP threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.serving.servers import in_process, wait_until
from uqkernels.serving.intake import Intake

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="libgomp is PyTorch's OpenMP only on Linux")


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def start_team():
    """The threads that join the calling one for an operator."""
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    before = thread_ids()
    torch.ones(1 << 20).exp()
    team = thread_ids() - before
    torch.set_num_threads(usual)
    assert team
    return team


def test_the_teams_that_loaded_the_model_and_prepared_a_request_end(loaded, monkeypatch):
    teams, encode = [], Intake._encode

    def encode_with_a_team(*arguments):
        teams.append(start_team())
        return encode(*arguments)

    def load_and_serve():
        teams.append(start_team())
        with in_process(loaded) as server:
            server.chat()
            wait_until(lambda: not set.union(*teams) & thread_ids(), seconds=10)

    monkeypatch.setattr(Intake, "_encode", encode_with_a_team)
    with ThreadPoolExecutor(1) as loader:
        loader.submit(load_and_serve).result()
    assert len(teams) == 2
