import pytest
import transformers as hf

from tests.hf.test_chat import CHATML, TOKENS
from tests.serving.servers import in_process
from tests.support import tiny
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.serving.decoding import Choice


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def loaded(folder):
    return load(folder, device="cpu")


@pytest.fixture
def qwen():
    """A model whose tokens grow with the photo: one for each square of 8 pixels."""
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 64, "longest_edge": 10**7}, patch_size=4)
    processor = hf.Qwen2_5_VLProcessor(
        images, tiny.tokenizer(**TOKENS), hf.Qwen2VLVideoProcessor(), chat_template=CHATML
    )
    return LoadedModel(tiny.build("qwen2_5_vl"), processor)


@pytest.fixture(scope="module")
def served(folder):
    """A server with its own copy of the model."""
    with in_process(load(folder, device="cpu")) as server:
        yield server


@pytest.fixture
def prefer(monkeypatch):
    """Makes the model write this text and then its end token, passing over the tokens that a constraint rules out."""

    def script(tokenizer, text):
        ids = [*tokenizer(text, add_special_tokens=False).input_ids, tiny.END]

        def draw(choice, scores):
            left = vars(choice).setdefault("script", iter(ids))
            return next((token for token in left if scores[token].isfinite()), scores.argmax())

        monkeypatch.setattr(Choice, "draw", draw)
        return ids

    return script
