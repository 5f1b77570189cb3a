"""An answer's attention and its core, side by side. It needs no torch, since `eval` draws it from stored maps."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

SIDE, GAP, _TITLE = 512, 8, 28
Size = tuple[int, int]


def _paint(size: Size, boxes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[height, width]: the sum of the `values` of the boxes over each pixel."""
    canvas = np.zeros(size[::-1])
    for box, value in zip(boxes, values, strict=True):
        if not np.isnan(box).any():
            x0, y0, x1, y1 = (box.clip(0, 1) * (size * 2)).round().astype(int)
            canvas[y0:y1, x0:x1] += value
    return canvas


def attention_maps(
    sizes: Sequence[Size], boxes: Sequence[np.ndarray], attention: Sequence[float], in_core: Sequence[bool]
) -> list[np.ndarray]:
    """For each image, uint8 [2, height, width]: its attention, and a shade that leaves only its core lit.

    A token's attention is spread over its area, so that a thumbnail's large cells and a tile's small ones add
    up. Where the model sees a place twice and only one of its tokens is in the core, the place is half lit.
    """
    splits = np.cumsum([len(own) for own in boxes])[:-1]
    heats, lit = [], []
    parts = (np.split(np.asarray(x, dtype=float), splits) for x in (attention, in_core))
    for size, own, mass, core in zip(sizes, boxes, *parts, strict=True):
        heats.append(_paint(size, own, mass / (own[:, 2:] - own[:, :2]).prod(1)))
        lit.append(_paint(size, own, core) / _paint(size, own, np.ones(len(own))).clip(min=1))
    # A few tokens often take most of the attention, and would leave the rest of the scale unused.
    top = np.quantile(np.concatenate([heat.ravel() for heat in heats]), 0.98) or 1.0
    pairs = (np.stack([heat / top, 0.85 * (1 - light)]) for heat, light in zip(heats, lit, strict=True))
    return [(pair.clip(0, 1) * 255).astype(np.uint8) for pair in pairs]


def darkened(photo: Image.Image, shade: Image.Image) -> Image.Image:
    return Image.composite(Image.new("RGB", photo.size), photo, shade.resize(photo.size, Image.Resampling.BILINEAR))


def fitted(images: Sequence[Image.Image]) -> list[Image.Image]:
    return [ImageOps.contain(image, (SIDE, SIDE)) for image in images]


def sheet(photos: Sequence[Image.Image], maps: Sequence[np.ndarray]) -> Image.Image:
    """A row for each of the `fitted` photos: its attention on the left, and on the right its core lit up."""
    column = max(240, *(photo.width for photo in photos)) + GAP
    page = Image.new("RGB", (2 * column - GAP, _TITLE + sum(p.height + GAP for p in photos) - GAP), "white")
    for x, title in ((0, "Attention (yellow is most)"), (column, "Core (lit): what VAUQ hides")):
        ImageDraw.Draw(page).text((x + 4, 5), title, fill="black", font_size=16)
    y = _TITLE
    for photo, pair in zip(photos, maps, strict=True):
        heat, shade = (Image.fromarray(own).resize(photo.size, Image.Resampling.NEAREST) for own in pair)
        colours = ImageOps.colorize(heat, black="#140b4d", mid="#d8345f", white="#fcf75e")
        page.paste(Image.blend(photo.convert("L").convert("RGB"), colours, 0.6), (0, y))
        page.paste(darkened(photo, shade), (column, y))
        y += photo.height + GAP
    return page
