from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.harness import DTYPES, assert_accurate, every_dtype, rand, scattered, seeded

both_reductions = pytest.mark.parametrize("reduce", ["min", "mean"])


def inputs(batch, beams, length, dtype=torch.float32):
    """Confidences, and spans of a few tokens, some of which touch."""
    runs = (rand(batch, beams, length, seed=1) < 0.4).cumsum(-1)
    inside = rand(batch, beams, length + 1, seed=2).gather(-1, runs) < 0.4
    return rand(batch, beams, length).to(dtype), torch.where(inside, runs, -1)


def check(backend, confidence, span_ids, threshold, reduce, valid=None):
    result = backend("beam_rerank", confidence, span_ids, threshold, reduce, valid=valid)
    exact = oracle.beam_confidence(confidence, span_ids, reduce)
    assert_accurate(result.beam_confidence, exact, exact.float())
    passes = (result.beam_confidence >= threshold) & (True if valid is None else valid)
    assert (result.index.dtype, result.accepted.dtype) == (torch.int64, torch.bool)
    assert result.accepted.tolist() == [any(row) for row in passes.tolist()]
    assert result.index.tolist() == [row.index(True) if any(row) else 0 for row in passes.tolist()]
    return result


@pytest.mark.smoke
@every_dtype
@both_reductions
def test_twenty_five_beams(backend, dtype, reduce):
    result = check(backend, *inputs(4, 25, 20, dtype), 0.45, reduce, rand(4, 25, seed=3) < 0.8)
    assert result.index.any()


@seeded(20)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 5, 33, 70]), st.sampled_from([1, 2, 9, 64, 131])),
    dtype=st.sampled_from(DTYPES),
    threshold=st.sampled_from([-inf, 0.05, 0.3, 0.9, inf]),
    reduce=st.sampled_from(["min", "mean"]),
)
def test_any_shape(backend, shape, dtype, threshold, reduce):
    check(backend, *inputs(*shape, dtype), threshold, reduce)


@pytest.mark.parametrize(("reduce", "lowest", "index"), [("min", [0.25, 0.25, inf], 2), ("mean", [0.25, 0.5, inf], 1)])
def test_worked_example(backend, reduce, lowest, index):
    confidence = torch.tensor([0.0, 0.25, 0.75, 1.0]).expand(1, 3, 4)
    span_ids = torch.tensor([[[-1, 0, 1, 1], [-1, 0, 0, -1], [-1, -1, -1, -1]]])
    result = check(backend, confidence, span_ids, 0.5, reduce)
    assert (result.beam_confidence.tolist(), result.index.item()) == ([lowest], index)


@both_reductions
def test_a_number_used_again_starts_a_new_span(backend, reduce):
    result = check(backend, torch.tensor([[[0.25, 0.0, 1.0]]]), torch.tensor([[[7, -1, 7]]]), 0.5, reduce)
    assert result.beam_confidence.item() == 0.25


@both_reductions
def test_nan_fails_inside_a_span_and_is_ignored_outside(backend, reduce):
    confidence = torch.tensor([[[0.9, nan, 0.9, 0.1], [nan, 0.9, -inf, 0.9]]])
    result = check(backend, confidence, torch.tensor([[[0, 0, 1, 2], [-1, 0, -1, 1]]]), -inf, reduce)
    assert result.index.item() == 1


@both_reductions
def test_infinite_confidences(backend, reduce):
    confidence = torch.tensor([[[-inf, 0.5, 0.5], [inf, inf, 0.5]]])
    check(backend, confidence, torch.tensor([0, 0, 1]).expand(1, 2, 3), 0.5, reduce)


def test_threshold_is_compared_in_float32(backend):
    spans = torch.zeros(1, 1, 1, dtype=torch.int32)
    assert check(backend, torch.full((1, 1, 1), 0.7), spans, 0.7, "min").accepted.item()


def test_padding_beams_never_pass(backend):
    valid = torch.tensor([[False, False, True], [False] * 3])
    result = check(backend, torch.ones(2, 3, 4), torch.full((2, 3, 4), -1), 0.5, "min", valid)
    assert (result.index.tolist(), result.accepted.tolist()) == ([2, 0], [True, False])


@both_reductions
def test_strided_views(backend, reduce):
    confidence, span_ids = inputs(3, 6, 11)
    check(backend, scattered(confidence), scattered(span_ids.int()), 0.4, reduce, scattered(rand(3, 6) < 0.7))


@both_reductions
@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 3, 0)], ids=str)
def test_empty(backend, reduce, shape):
    check(backend, *inputs(*shape), 0.5, reduce)
