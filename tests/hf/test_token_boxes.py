"""A spot in the photo changes the features of just those tokens whose boxes it lies in."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw

import uqkernels as uq
from tests.support import tiny
from uqkernels.api.heatmap import draw
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes

pytestmark = pytest.mark.smoke
SQUARE = {"height": 32, "width": 32}
CLIP = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
TILED = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
QWEN = (hf.Qwen2VLImageProcessor, {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2400}})
CASES = {
    "llava-cropped": (hf.CLIPImageProcessor, CLIP),
    "llava-padded": (hf.LlavaImageProcessor, {**CLIP, "do_pad": True}),
    "llava_next": (hf.LlavaNextImageProcessor, {**CLIP, "image_grid_pinpoints": tiny.PINPOINTS}),
    "llava_onevision": (hf.LlavaOnevisionImageProcessor, {"size": SQUARE, "image_grid_pinpoints": tiny.PINPOINTS}),
    "llava_onevision-two": (hf.LlavaOnevisionImageProcessor, {"size": SQUARE, "image_grid_pinpoints": tiny.PINPOINTS}),
    "qwen2_5_vl": QWEN,
    "qwen3_vl": QWEN,
    "qwen3_5": QWEN,
    "internvl": (hf.GotOcr2ImageProcessor, {"size": SQUARE, "crop_to_patches": True, "max_patches": 6}),
    "idefics3": (hf.Idefics3ImageProcessor, TILED),
    "smolvlm": (hf.SmolVLMImageProcessor, TILED),
    "smolvlm-whole": (hf.SmolVLMImageProcessor, {**TILED, "do_image_splitting": False}),
    "gemma3": (hf.Gemma3ImageProcessor, {"size": SQUARE}),
}


@torch.no_grad()
def features(model, processor, images):
    inputs = processor(images=[images], return_tensors="pt")
    inputs.pop("num_patches", None), inputs.pop("num_crops", None)
    output = model.model.get_image_features(**inputs, return_dict=True).pooler_output
    return torch.cat([x.reshape(-1, 64) for x in output])


@pytest.mark.parametrize("size", [(300, 170), (200, 310)])
@pytest.mark.parametrize("case", CASES)
def test_spot(case, size):
    model, processor = tiny.build(case.split("-")[0]), CASES[case][0](**CASES[case][1])
    for name, parameter in model.named_parameters():  # with no attention in the tower, a token sees its own cell
        if ("vision" in name or "visual" in name) and "att" in name and "norm" not in name:
            parameter.data.zero_()
    plain, extra = Image.new("RGB", size, "grey"), [Image.new("RGB", (90, 60), "red")] * case.endswith("two")
    boxes = torch.cat(
        token_boxes(LoadedModel(model, SimpleNamespace(image_processor=processor), "native"), [plain, *extra])
    )
    before = features(model, processor, [plain, *extra])
    assert len(boxes) == len(before)
    for x, y in ((0.31, 0.43), (0.69, 0.28), (0.56, 0.71)):
        spotted = plain.copy()
        ImageDraw.Draw(spotted).circle((x * size[0], y * size[1]), 5, fill="white")
        change = (features(model, processor, [spotted, *extra]) - before).norm(dim=1)
        own = torch.arange(len(boxes)) < len(boxes) // (1 + len(extra))
        outside = (torch.cat([boxes[:, :2] - torch.tensor([x, y]), torch.tensor([x, y]) - boxes[:, 2:]], 1)).amax(1)
        assert (change[own & (outside < 0)] > 0).all() and (own & (outside < 0)).any()
        assert (outside[change > 0.2 * change.max()] < 0.06).all()  # resampling spreads the spot a little
        assert not change[~own | outside.isnan()].any()


def test_drawing_puts_attention_and_core_on_the_token():
    boxes = torch.tensor([[0, 0, 0.5, 1], [0.5, 0, 1, 0.5], [0.5, 0.5, 1, 1], [torch.nan] * 4])
    sheet = np.asarray(draw([Image.new("RGB", (512, 256), "grey")], [boxes], [1, 0, 3, 9], [False, False, True, True]))
    rows, left = sheet[-256:].sum(2), (200, 100)
    assert rows[200, 400] > rows[left] > rows[50, 400]
    assert rows[50, -100] == rows[200, -400] < 100 < rows[200, -100] == 3 * 128  # only the core is lit


def test_drawing_refuses_another_token_count():
    with pytest.raises(uq.UnsupportedError, match="3 image tokens"):
        draw([Image.new("RGB", (8, 8))], [torch.zeros(4, 4)], [1, 2, 3], [True] * 3)
