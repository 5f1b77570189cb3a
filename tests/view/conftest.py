import pytest

import uqkernels as uq
from tests import tiny
from tests.serving.servers import photo
from uqkernels.hf.models.loading import load

TEXT = 'A cat sees 2 owls by a sign that says "GO".'


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("viewed"))


@pytest.fixture(scope="session")
def loaded(folder):
    return load(folder, device="cpu")


@pytest.fixture(scope="session")
def answer(loaded):
    """To one square photo, which is 4 x 4 tokens."""
    inputs, ids = loaded.prompts([[photo()]], ["What?"]), loaded.answer_ids("What?", TEXT)
    return uq.score(loaded.model, inputs, [ids], processor=loaded.processor, claims=True)[0]


def looking_at(token, count=16):
    return [float(index == token) for index in range(count)]
