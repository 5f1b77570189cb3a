"""The answer's attention, and the core, drawn over the photo."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from uqkernels.errors import UnsupportedError
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.vauq.answer import Answer

_SIDE, _GAP, _TITLE = 512, 8, 28


def paint(size: tuple[int, int], boxes: Tensor, values: np.ndarray) -> np.ndarray:
    """[height, width]: the sum of the `values` of the boxes over each pixel."""
    canvas = np.zeros(size[::-1])
    for box, value in zip(boxes.numpy(), values, strict=True):
        if not np.isnan(box).any():
            x0, y0, x1, y1 = (box.clip(0, 1) * (size * 2)).round().astype(int)
            canvas[y0:y1, x0:x1] += value
    return canvas


def _grey(shares: np.ndarray) -> Image.Image:
    return Image.fromarray((shares.clip(0, 1) * 255).astype(np.uint8))


def draw(
    images: Sequence[Image.Image], boxes: Sequence[Tensor], attention: Sequence[float], in_core: Sequence[bool]
) -> Image.Image:
    """A row for each image: its attention on the left, and its core blacked out on the right.

    A token's attention is spread over its area, so that a thumbnail's large cells and a tile's small ones add
    up. Where the model sees a place twice and only one of its tokens is hidden, the place is half dark.
    """
    counts = [len(own) for own in boxes]
    if sum(counts) != len(attention):
        raise UnsupportedError(
            f"the prompt has {len(attention)} image tokens where these images should give {sum(counts)}: "
            "a heat map needs still images, prepared with the processor's own settings"
        )
    photos = [ImageOps.contain(image, (_SIDE, _SIDE)) for image in images]
    splits = np.cumsum(counts)[:-1]
    heats, hidden = [], []
    parts = (np.split(np.asarray(x, dtype=float), splits) for x in (attention, in_core))
    for photo, own, mass, core in zip(photos, boxes, *parts, strict=True):
        heats.append(paint(photo.size, own, mass / (own[:, 2:] - own[:, :2]).prod(1).numpy()))
        hidden.append(paint(photo.size, own, core) / paint(photo.size, own, np.ones(len(own))).clip(min=1))
    # A few tokens often take most of the attention, and would leave the rest of the scale unused.
    top = np.quantile(np.concatenate([heat.ravel() for heat in heats]), 0.98) or 1.0

    column = max(240, *(photo.width for photo in photos)) + _GAP
    sheet = Image.new("RGB", (2 * column - _GAP, _TITLE + sum(p.height + _GAP for p in photos) - _GAP), "white")
    for x, title in ((0, "Attention (yellow is most)"), (column, "Core (dark is hidden)")):
        ImageDraw.Draw(sheet).text((x + 4, 5), title, fill="black", font_size=16)
    y = _TITLE
    for photo, heat, shade in zip(photos, heats, hidden, strict=True):
        colours = ImageOps.colorize(_grey(heat / top), black="#140b4d", mid="#d8345f", white="#fcf75e")
        sheet.paste(Image.blend(photo.convert("L").convert("RGB"), colours, 0.6), (0, y))
        sheet.paste(Image.composite(Image.new("RGB", photo.size), photo, _grey(0.85 * shade)), (column, y))
        y += photo.height + _GAP
    return sheet


def draw_answer(loaded: LoadedModel, images: Sequence[Image.Image], answer: Answer) -> Image.Image:
    # The core is the tokens with most attention, ties going to the earlier one.
    rank = np.argsort(np.argsort(-np.asarray(answer.image_attention), kind="stable"))
    return draw(images, token_boxes(loaded, images), answer.image_attention, (rank < len(answer.core)).tolist())


def heatmap(model: Any, processor: Any, images: Image.Image | Sequence[Image.Image], answer: Answer) -> Image.Image:
    """Draw `answer`'s attention and core over the images of its prompt.

    The images must have gone through `processor` with the settings that it holds, none given per call.
    """
    photos = [images] if isinstance(images, Image.Image) else images
    return draw_answer(LoadedModel(model, processor, "native"), [photo.convert("RGB") for photo in photos], answer)
