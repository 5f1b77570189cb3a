"""Recognises a heat map from the first release, which left no mark in the file, by the titles along its top."""

import numpy as np
from PIL import Image, ImageDraw

_WIDTHS, _GAP, _TITLE_HEIGHT = range(488, 1033), 8, 28


def is_unmarked_heat_map(picture: Image.Image) -> bool:
    """The pixels need only be close, since the file may be a JPEG."""
    if picture.width not in _WIDTHS:
        return False
    strip = Image.new("L", (picture.width, _TITLE_HEIGHT), "white")
    for x, title in ((0, "Attention (yellow is most)"), ((picture.width + _GAP) // 2, "Core (dark is hidden)")):
        ImageDraw.Draw(strip).text((x + 4, 5), title, fill="black", font_size=16)
    expected, found = (255.0 - np.asarray(own) for own in (strip, picture.crop((0, 0, *strip.size)).convert("L")))
    return bool(np.linalg.norm(found - expected) < np.linalg.norm(expected) / 3)
