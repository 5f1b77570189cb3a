import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.harness import (
    DTYPES,
    assert_accurate,
    assert_same_bits,
    every_dtype,
    rand,
    randn,
    scattered,
    seeded,
)


def check(backend, logits, targets=None):
    if targets is None:
        targets = (rand(len(logits)) * logits.shape[1]).long()
    stats = backend("token_stats", logits, targets)
    exact, plain = oracle.token_stats(logits.double(), targets), oracle.token_stats(logits.float(), targets)
    for name, *values in zip(stats._fields, stats, exact, plain, strict=True):
        assert_accurate(*values, name)
    return stats


@pytest.mark.smoke
@every_dtype
def test_odd_vocabulary(backend, dtype):
    check(backend, 3 * randn(3, 32001, dtype=dtype))


@every_dtype
def test_one_row_of_a_large_vocabulary(backend, dtype):
    check(backend, 3 * randn(1, 262144, dtype=dtype))


@seeded(25)
@given(
    rows=st.integers(1, 9),
    vocabulary=st.integers(1, 70) | st.integers(1000, 9000),
    dtype=st.sampled_from(DTYPES),
    spread=st.sampled_from([0.01, 3.0, 40.0]),
    banned=st.sampled_from([0.0, 0.5, 0.99]),
)
def test_any_shape(backend, rows, vocabulary, dtype, spread, banned):
    logits = spread * randn(rows, vocabulary, dtype=dtype)
    logits[:, 1:].masked_fill_(rand(rows, vocabulary - 1) < banned, -math.inf)
    check(backend, logits)


def test_many_rows(backend):
    check(backend, randn(150, 130))


def test_known_values(backend):
    logits = torch.full((2, 20000), -math.inf)
    logits[0, -8:], logits[1, 12345] = 2.0, -7.0
    stats = backend("token_stats", logits, torch.tensor([19999, 0]))
    assert stats.entropy.tolist() == pytest.approx([math.log(8), 0], abs=1e-6)
    assert stats.logprob.tolist() == pytest.approx([-math.log(8), -math.inf], abs=1e-6)
    assert stats.logsumexp.tolist() == pytest.approx([2 + math.log(8), -7], abs=1e-6)


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_a_shift_leaves_the_entropy_alone(backend, shift):
    logits = (3 * randn(2, 5000) * 64).round() / 64
    expected = check(backend, logits).entropy
    torch.testing.assert_close(backend("token_stats", logits + shift).entropy, expected, rtol=0, atol=1e-5)


def test_rising_and_falling_logits(backend):
    ramp = torch.linspace(-300, 300, 40000)
    check(backend, torch.stack([ramp, ramp.flip(0)]))


@every_dtype
def test_the_lowest_finite_logit_is_a_probability_of_zero(backend, dtype):
    logits = randn(2, 20000, dtype=dtype)
    logits[:, :15000] = torch.finfo(dtype).min
    check(backend, logits, torch.tensor([15000, 19999]))


@pytest.mark.parametrize("where", [0, 9000, 20000])
def test_nan_spoils_its_own_row_only(backend, where):
    logits = randn(3, 20001)
    logits[0, where] = logits[2, where] = math.nan
    logits[2].masked_fill_(~logits[2].isnan(), -math.inf)
    assert check(backend, logits).entropy.isnan().tolist() == [True, False, True]


def test_a_row_with_no_possible_token(backend):
    stats = check(backend, torch.full((1, 100), -math.inf))
    assert stats.entropy.isnan().all()
    assert stats.logsumexp.item() == -math.inf


@pytest.mark.smoke
def test_targets_out_of_range(backend):
    stats = check(backend, randn(6, 50), torch.tensor([-1, -100, 50, 2**32 + 1, -(2**63), 49]))
    assert stats.logprob.isnan().tolist() == [True] * 5 + [False]


@every_dtype
@pytest.mark.parametrize(
    "view",
    [scattered, lambda x: x[:, 3:-2], lambda x: x.T.contiguous().T, lambda x: x[:1].expand(3, -1)],
    ids=["scattered", "sliced", "transposed", "expanded"],
)
def test_strided_views(backend, dtype, view):
    check(backend, view(3 * randn(3, 2500, dtype=dtype)), scattered(torch.tensor([0, 7, 2490])))


@pytest.mark.parametrize("shape", [(), (2, 3), (0,), (2, 0)], ids=str)
def test_leading_dimensions(backend, shape):
    logits = randn(*shape, 40)
    stats = backend("token_stats", logits, torch.ones(shape, dtype=torch.int32))
    torch.testing.assert_close(stats.logprob, logits.log_softmax(-1)[..., 1])
    assert stats.entropy.shape == stats.logsumexp.shape == shape
    assert backend("token_stats", logits).logprob is None


def test_same_bits_twice(backend):
    logits, targets = randn(2, 50257), torch.tensor([1, 2])
    assert_same_bits(backend("token_stats", logits, targets), backend("token_stats", logits, targets))
