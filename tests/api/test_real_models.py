import json
from pathlib import Path

import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

import uqkernels as uq
from tests.support.checks import assert_same
from uqkernels.files.images import read_image
from uqkernels.hf.definition import definition
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import load

pytestmark = pytest.mark.real_model
PHOTOS = Path(__file__).parents[2] / "examples" / "photos"
GOLDEN = [json.loads(line) for line in (Path(__file__).parents[1] / "golden" / "vauq.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def smolvlm():
    return load(device="cpu")


@pytest.fixture(scope="module")
def unfused():
    return load(device="cpu", fuse=False)


def chat(processor, turns, **options):
    text = processor.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], add_generation_prompt=True
    )
    return processor(text=text, return_tensors="pt", **options)


def words(text):
    return {"type": "text", "text": text}


def assert_real_definition(model, inputs):
    # The tower is no part of what is compared, and on a CPU it is most of the time: run it once.
    with FeatureStore().attach(model):
        (answer,) = uq.generate(model, inputs, max_new_tokens=10)
        expected = definition(model, inputs, answer.token_ids, answer.config.layers, answer.config.mask_ratio)
    assert_same(answer, expected, tolerance=1e-3)
    return answer


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda golden: golden["image"])
@pytest.mark.parametrize("loaded", ["smolvlm", "unfused"])
def test_the_authors_values(request, loaded, golden):
    smolvlm = request.getfixturevalue(loaded)
    turn = ("user", [words(golden["question"]), {"type": "image"}])
    inputs = chat(smolvlm.processor, [turn], images=[read_image(PHOTOS / golden["image"])], do_image_splitting=False)
    assert inputs["input_ids"].tolist() == [golden["input_ids"]]
    assert smolvlm.answer_ids(golden["question"], golden["answer"]) == golden["answer_ids"]
    config = uq.VAUQConfig(range(*golden["layers"]), golden["mask_ratio"], golden["alpha"])
    for answer in (
        *uq.generate(smolvlm.model, inputs, config, max_new_tokens=64),
        *uq.score(smolvlm.model, inputs, [golden["answer_ids"]], config),
    ):
        assert (answer.token_ids, answer.core) == (golden["answer_ids"], golden["core"])
        for field in ("entropy", "masked_entropy", "vauq"):
            assert getattr(answer, field) == pytest.approx(golden[field], abs=1e-3)
        assert uq.Parts(answer, smolvlm.processor).text == golden["answer"]


def test_thirteen_tiles(smolvlm):
    photo = read_image(PHOTOS / "chelsea.png").crop((0, 64, 512, 448))
    inputs = chat(smolvlm.processor, [("user", [{"type": "image"}, words("What animal is this?")])], images=[photo])
    answer = assert_real_definition(smolvlm.model, inputs)
    assert len(answer.image_attention) == 13 * 64
    assert uq.heatmap(smolvlm.model, smolvlm.processor, photo, answer).width > 2 * photo.width


def test_conversation_with_an_image_in_each_turn(smolvlm):
    turns = [
        ("user", [{"type": "image"}, words("What is this?")]),
        ("assistant", [words("A cat.")]),
        ("user", [{"type": "image"}, words("And this?")]),
    ]
    photos = [read_image(PHOTOS / name) for name in ("chelsea.png", "rocket.png")]
    answer = assert_real_definition(
        smolvlm.model, chat(smolvlm.processor, turns, images=photos, do_image_splitting=False)
    )
    assert len(answer.image_attention) == 2 * 64


def test_video():
    loaded = load("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", device="cpu")
    photo = np.asarray(read_image(PHOTOS / "rocket.png"))
    frames = np.stack([photo[shift : shift + 384, 64:448] for shift in (0, 64, 128)])
    metadata = VideoMetadata(total_num_frames=3, fps=1, duration=3, frames_indices=[0, 1, 2])
    turn = ("user", [{"type": "video"}, words("What is in this video?")])
    inputs = chat(loaded.processor, [turn], videos=[[frames]], video_metadata=[metadata], do_sample_frames=False)
    assert len(assert_real_definition(loaded.model, inputs).image_attention) == 3 * 64
