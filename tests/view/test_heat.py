import numpy as np
import pytest

from uqkernels.view.heat import heat_map, pointed_box

# Four columns of two rows, and a separator that has no place.
BOXES = np.array([*([x / 4, y / 2, (x + 1) / 4, (y + 1) / 2] for y in range(2) for x in range(4)), [np.nan] * 4])


def test_the_map_peaks_on_the_heavy_token_and_the_box_is_round_it():
    weights = [0, 0, 0, 0, 0, 0, 0.1, 0, 0.9]
    heat = heat_map(BOXES, weights, (20, 10))
    assert heat.shape == (10, 20) and np.unravel_index(heat.argmax(), heat.shape) == (7, 12)
    assert pointed_box(BOXES, weights) == pytest.approx((0.5, 0.5, 0.75, 1.0), abs=0.08)


def test_neighbours_outweigh_a_lone_token():
    x0, _, x1, _ = pointed_box(BOXES, [0.2, 0.2, 0, 0, 0.2, 0, 0, 0.3, 0])
    assert x0 < 0.1 and x1 < 0.6


def test_an_empty_map_points_nowhere():
    assert pointed_box(BOXES, [0] * 9) is None
