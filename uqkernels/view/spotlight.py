"""Where a claim looks, ready to draw: a shade over each photo that is clear where the claim's heat map is hot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from uqkernels.view.heat import Box, heat_map, pointed_box

_SIDE = 96  # the map is smooth, so a small one can be scaled up
_DARKEST = 0.72


class Spotlight(NamedTuple):
    """`shade` is a small grey image, 0 where the photo shows through. Only the photo with the peak has a `box`."""

    shade: Image.Image
    box: Box | None


def spotlights(boxes: Sequence[np.ndarray], weights: Sequence[float]) -> list[Spotlight]:
    """One for each photo, on a common scale. `boxes` are each photo's token boxes, and `weights` has one a token."""
    parts = np.split(np.asarray(weights, dtype=float), np.cumsum([len(own) for own in boxes])[:-1])
    maps = [heat_map(own, part, (_SIDE, _SIDE)) for own, part in zip(boxes, parts, strict=True)]
    peaks = [heat.max() for heat in maps]
    hottest = int(np.argmax(peaks))
    # Squared, because smoothing leaves a haze over the whole photo that would hide the peak.
    shades = (_DARKEST * (1 - (heat / (peaks[hottest] or 1.0)) ** 2) for heat in maps)
    return [
        Spotlight(
            Image.fromarray((255 * shade).round().astype(np.uint8)),
            pointed_box(boxes[index], parts[index]) if index == hottest else None,
        )
        for index, shade in enumerate(shades)
    ]
