"""Prompts that were prepared alone and then joined, against the batch that each real processor makes."""

import pytest
import torch
import transformers as hf

from tests.hf.test_chat import CHATML, TOKENS
from tests.serving.servers import photo
from tests.support import tiny
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.serving.joining import image_layout, join

pytestmark = pytest.mark.smoke


def llava_next():
    images = hf.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, image_grid_pinpoints=tiny.PINPOINTS
    )
    return hf.LlavaNextProcessor(images, tiny.tokenizer(**TOKENS), patch_size=8, chat_template=CHATML)


def idefics3():
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    return hf.Idefics3Processor(images, tiny.tokenizer(**TOKENS), image_seq_len=16, chat_template=CHATML)


@pytest.mark.parametrize("family", ["llava", "qwen", "llava_next", "idefics3"])
def test_joined_prompts_are_the_processors_own_batch(request, family):
    if family in ("llava", "qwen"):
        loaded = request.getfixturevalue("loaded" if family == "llava" else family)
    else:
        loaded = LoadedModel(tiny.build(family), globals()[family](), resolution="native")
    parts = [[photo(0, 64), "A?"], [photo(1).resize((96, 30)), photo(2, 90), "Longer?"], [photo(3).resize((30, 60))]]
    conversations = [[Turn("user", own)] for own in parts]
    alone = [loaded.encode([turns]) for turns in conversations]
    assert len(set(map(image_layout, alone))) == 1
    torch.testing.assert_close(join(alone, tiny.PAD), dict(loaded.encode(conversations)), atol=0, rtol=0)


def test_images_that_cannot_share_a_tensor_have_different_layouts():
    wide, tall = ({"pixel_values": torch.zeros(1, 3, *size)} for size in ((8, 16), (16, 8)))
    assert image_layout(wide) != image_layout(tall) and not image_layout({"input_ids": torch.zeros(1, 3)})
