import pytest
import torch

from tests.ops.attention_cases import check_attention_mass, every_row_count, inputs, int32, random_mask
from tests.ops.harness import assert_same_bits, every_dtype


@pytest.mark.smoke
@every_dtype
@every_row_count
def test_knockout(backend, dtype, rows):
    q, k, v = inputs(rows=rows, dtype=dtype)
    check_attention_mass(backend, q, k, v, key_mask=random_mask(2, 90), kv_len=int32([90, 77]))


@pytest.mark.parametrize(("rows", "keys", "size"), [(1, 1, 64), (3, 700, 80), (33, 65, 96), (150, 129, 256)])
@pytest.mark.parametrize("causal", [True, False])
def test_shapes(backend, rows, keys, size, causal):
    check_attention_mass(backend, *inputs(1, 1, 7, rows, keys, size), causal=causal, mass="per head")


@every_row_count
@pytest.mark.parametrize("infinity", [torch.inf, -torch.inf])
def test_an_infinite_lse_adds_nothing(backend, rows, infinity):
    q, k, v = inputs(rows=rows)
    _, lse = backend("attention", q, k, v, return_lse=True)
    lse[0, :3] = infinity
    mass = torch.zeros(2, 4, 90)
    backend("attention_mass", q, k, lse, mass)
    torch.testing.assert_close(mass.sum(2), torch.tensor([[0.0, 0, 0, rows], [rows] * 4]))


@every_row_count
def test_same_bits_twice(backend, rows):
    q, k, _ = inputs(1, 2, 3, rows, 300)
    first, second = torch.zeros(2, 1, 300)
    for mass in (first, second):
        backend("attention_mass", q, k, torch.full((1, 6, rows), 7.0), mass)
    assert first.sum() > 0
    assert_same_bits([first], [second])


@pytest.mark.parametrize("shape", [{"batch": 0}, {"rows": 0}, {"keys": 0}], ids=str)
def test_empty(backend, shape):
    check_attention_mass(backend, *inputs(**shape))
