import pytest

from tests import tiny
from uqkernels.hf.models.loading import load


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def loaded(folder):
    return load(folder, device="cpu")
