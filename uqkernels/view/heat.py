"""From a claim's weight on each image token to a smooth map over the photo, and the box that it points to."""

from collections.abc import Sequence

import numpy as np

Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as shares of the photo's width and height

# In token widths. A token that sees an object is often the one beside it, so neighbours support each other.
_SPREAD = 0.75
_SIDE = 128


def heat_map(boxes: np.ndarray, weights: Sequence[float] | np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """[height, width] for a `size` of (width, height): each token's weight, spread round its box.

    `boxes` is [n, 4], with NaN for a token that has no place in the photo. The maps of a prompt's photos are on one
    scale, and a thumbnail's large cells count as much as the tile's small ones under them.
    """
    placed = ~np.isnan(boxes).any(1)
    starts, stops = boxes[placed, :2], boxes[placed, 2:]
    across, down = (
        np.exp(-0.5 * (((np.arange(count) + 0.5) / count - centre[:, None]) / (_SPREAD * side[:, None])) ** 2)
        for count, centre, side in zip(size, ((starts + stops) / 2).T, (stops - starts).T, strict=True)
    )
    return (down * np.asarray(weights)[placed, None]).T @ across


def pointed_box(boxes: np.ndarray, weights: Sequence[float] | np.ndarray) -> Box | None:
    """The box round the map's peak, out to where it falls below 70% along each axis. None for an empty map."""
    heat = heat_map(boxes, weights, (_SIDE, _SIDE))
    if not heat.max() > 0:
        return None
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    edges = []
    for line, peak in ((heat[y], x), (heat[:, x], y)):
        cold = np.flatnonzero(line < 0.7 * heat.max())
        edges.append((cold[cold < peak].max(initial=-1) + 1, cold[cold > peak].min(initial=_SIDE)))
    (x0, x1), (y0, y1) = edges
    return int(x0) / _SIDE, int(y0) / _SIDE, int(x1) / _SIDE, int(y1) / _SIDE
