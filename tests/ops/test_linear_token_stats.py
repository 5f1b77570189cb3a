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


def inputs(rows, width, vocabulary, dtype=torch.float32):
    return randn(rows, width, dtype=dtype, seed=1), (3 * width**-0.5 * randn(vocabulary, width, seed=2)).to(dtype)


def check(backend, hidden, weight, targets=None, bias=None, softcap=None):
    if targets is None:
        targets = (rand(len(hidden)) * len(weight)).long()

    def expected(dtype):
        logits = hidden.to(dtype) @ weight.to(dtype).T + (0 if bias is None else bias.to(dtype))
        return oracle.token_stats(logits if softcap is None else (logits / softcap).tanh() * softcap, targets)

    stats = backend("linear_token_stats", hidden, weight, targets, bias=bias, softcap=softcap)
    for name, *values in zip(stats._fields, stats, expected(torch.float64), expected(torch.float32), strict=True):
        assert_accurate(*values, name)
    return stats


@pytest.mark.smoke
@every_dtype
@pytest.mark.parametrize("rows", [1, 33])
def test_bias_and_softcap(backend, dtype, rows):
    check(backend, *inputs(rows, 72, 1001, dtype), bias=randn(1001, dtype=dtype), softcap=8.0)


@seeded(20)
@given(
    rows=st.sampled_from([1, 2, 3, 5, 8, 9, 16, 31, 130]),
    width=st.sampled_from([1, 13, 64, 100, 576]),
    vocabulary=st.integers(1, 40) | st.integers(250, 700),
    dtype=st.sampled_from(DTYPES),
    biased=st.booleans(),
    softcap=st.sampled_from([None, 30.0]),
)
def test_any_shape(backend, rows, width, vocabulary, dtype, biased, softcap):
    bias = randn(vocabulary, dtype=dtype) if biased else None
    check(backend, *inputs(rows, width, vocabulary, dtype), bias=bias, softcap=softcap)


def test_odd_vocabulary(backend):
    check(backend, *inputs(3, 16, 32001, torch.bfloat16), torch.tensor([0, 16000, 32000]))


def test_wide_hidden_state(backend):
    check(backend, *inputs(20, 2100, 70))


@pytest.mark.parametrize("softcap", [None, 8.0])
def test_hundreds_of_rows(backend, softcap):
    bias = randn(4200, dtype=torch.bfloat16)
    bias[:2100] = -math.inf
    hidden, weight = inputs(520, 16, 4200, torch.bfloat16)
    with torch.autocast("cpu"):
        stats = backend("linear_token_stats", hidden, weight, bias=bias, softcap=softcap)
    expected = check(backend, hidden, weight, torch.arange(520) * 9 - 20, bias, softcap)
    assert torch.equal(stats.entropy, expected.entropy)


@pytest.mark.parametrize("rows", [2, 20])
def test_a_bias_of_minus_infinity_bans_a_token(backend, rows):
    bias = torch.zeros(1500)
    bias[:1100] = -math.inf
    check(backend, *inputs(rows, 32, 1500), bias=bias)


@pytest.mark.parametrize("rows", [3, 20])
def test_nan_spoils_its_own_row_only(backend, rows):
    hidden, weight = inputs(rows, 32, 300)
    hidden[1, 5] = math.nan
    assert check(backend, hidden, weight).entropy.isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize("repeats", [1, 5])
def test_targets_out_of_range(backend, repeats):
    targets = torch.tensor([-1, 50, 2**32 + 1, -(2**63), 49] * repeats)
    stats = check(backend, *inputs(len(targets), 16, 50), targets)
    assert stats.logprob.isnan().tolist() == ([True] * 4 + [False]) * repeats


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("view", [scattered, lambda x: x.T.contiguous().T], ids=["scattered", "transposed"])
def test_strided_views(backend, rows, view):
    hidden, weight = map(view, inputs(rows, 40, 300))
    check(backend, hidden, weight, scattered(torch.arange(rows)), scattered(randn(300)))


@pytest.mark.parametrize("shape", [(), (2, 3), (0,)], ids=str)
def test_leading_dimensions(backend, shape):
    hidden, weight = randn(*shape, 16), randn(40, 16)
    stats = backend("linear_token_stats", hidden, weight)
    torch.testing.assert_close(stats.logsumexp, (hidden @ weight.T).logsumexp(-1))
    assert stats.logprob is None


@pytest.mark.parametrize("rows", [1, 20])
def test_same_bits_twice(backend, rows):
    arguments = *inputs(rows, 64, 3000), torch.arange(rows)
    assert_same_bits(backend("linear_token_stats", *arguments), backend("linear_token_stats", *arguments))
