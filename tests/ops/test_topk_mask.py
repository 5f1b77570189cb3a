from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.harness import DTYPES, every_dtype, rand, randn, scattered, seeded


def check(backend, scores, eligible, ratio):
    mask = backend("topk_mask", scores, eligible, ratio)
    assert mask.dtype == torch.bool
    assert torch.equal(mask, oracle.topk_mask(scores, eligible, ratio))
    return mask


@pytest.mark.smoke
@every_dtype
def test_each_row_counts_its_own_entries(backend, dtype):
    eligible = rand(4, 637) < torch.tensor([[0.0], [0.1], [0.9], [1.0]])
    check(backend, randn(4, 637, dtype=dtype), eligible, 0.6)


@seeded(25)
@given(
    batch=st.integers(1, 3),
    length=st.integers(1, 40) | st.integers(500, 1100),
    dtype=st.sampled_from(DTYPES),
    ratio=st.sampled_from([0.0, 1e-9, 0.3, 0.6, 1.0]) | st.floats(0, 1),
    decimals=st.sampled_from([0, 1, 6]),
)
def test_any_shape_with_ties_and_nan(backend, batch, length, dtype, ratio, decimals):
    scores = randn(batch, length).round(decimals=decimals).masked_fill(rand(batch, length, seed=1) < 0.2, nan)
    check(backend, scores.to(dtype), rand(batch, length, seed=2) < 0.8, ratio)


@pytest.mark.parametrize(
    ("length", "ratio", "count"),
    [(90, 0.7, 62), (576, 0.6, 345), (100, 0.29, 28), (5, 0.01, 1), (5, 0, 0), (5, 1, 5)],
)
def test_count_is_taken_in_float64_and_ties_go_to_the_lower_index(backend, length, ratio, count):
    mask = backend("topk_mask", torch.ones(1, length), torch.ones(1, length, dtype=torch.bool), ratio)
    assert mask[0].tolist() == [True] * count + [False] * (length - count)


@every_dtype
def test_order_of_special_values(backend, dtype):
    scores = torch.tensor([[nan, -inf, -0.0, 0.0, -nan, inf, -1.0, 1.0]], dtype=dtype)
    ranking = [5, 7, 2, 3, 6, 1, 0, 4]
    for count in range(1, 9):
        mask = backend("topk_mask", scores, torch.ones(1, 8, dtype=torch.bool), count / 8)
        assert mask[0].nonzero().flatten().tolist() == sorted(ranking[:count])


def test_long_row(backend):
    check(backend, rand(1, 20011).round(decimals=3), rand(1, 20011, seed=1) < 0.9, 0.6)


def test_strided_views(backend):
    check(backend, scattered(randn(3, 70)), scattered(rand(3, 70) < 0.5), 0.5)
    check(backend, randn(70, 3).T, (rand(1, 70) < 0.5).expand(3, -1), 0.5)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)], ids=str)
def test_empty(backend, shape):
    check(backend, torch.zeros(shape), torch.ones(shape, dtype=torch.bool), 0.5)
