"""An FP8 cache gives what the same values give in the queries' dtype."""

import pytest
import torch

from tests.ops import oracle
from tests.ops.attention_cases import assert_mass, int32, random_mask
from tests.ops.harness import assert_accurate, every_dtype, randn
from tests.ops.packed_cases import packed_inputs
from uqkernels.errors import InputError

both_formats = pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])


@both_formats
@every_dtype
def test_packed_attention(backend, fp8, dtype):
    (*rows, k, v), index = packed_inputs([(1, 0, 90), (20, 1, 67)], dtype=dtype)
    k, v, index["key_mask"] = k.to(fp8), v.to(fp8), random_mask(2, 90, 0.6)
    widened = [*rows, k.to(dtype), v.to(dtype)]
    exact, single, plain = (
        oracle.packed_attention(*widened, x, **index) for x in (torch.float64, torch.float32, dtype)
    )
    mass = torch.zeros(2, 90)
    assert_accurate(backend("packed_attention", *rows, k, v, **index, mass=mass), exact[0], plain[0])
    assert_mass(mass, torch.zeros(2, 90), exact[2], single[2])


@both_formats
@pytest.mark.parametrize("transposed", [False, True])
def test_every_byte_is_read_as_pytorch_reads_it(backend, fp8, transposed):
    """A row that sees one key returns that key's value."""
    values = torch.arange(256, dtype=torch.uint8).view(8, 32)
    values = (values.T.contiguous().T if transposed else values).view(fp8)[:, None, None]
    q, keys = torch.zeros(8, 1, 32), torch.zeros(8, 1, 1, 32).to(fp8)
    index = {"row_starts": int32(list(range(9))), "sequence": int32(list(range(8))), "prefix_len": int32([1] * 8)}
    out = backend("packed_attention", q, q, q, keys, values, **index, row_mask=torch.zeros(8, dtype=torch.bool))
    finite = values.float().isfinite().view(8, 1, 32)
    assert torch.equal(out[finite], values.float().view(8, 1, 32)[finite])
    assert not out[~finite].isfinite().any()


@both_formats
def test_attention_over_pages(backend, fp8):
    q, (k, v) = randn(2, 4, 3, 32), randn(2, 6, 16, 2, 32, seed=1).to(fp8)
    table = {"block_table": int32([[4, 0, 2], [1, 5, 3]]), "kv_len": int32([40, 17])}
    expected = backend("attention", q, k.float(), v.float(), **table)
    torch.testing.assert_close(backend("attention", q, k, v, **table), expected)


def test_keys_and_values_have_one_format(backend):
    (*rows, k, v), index = packed_inputs([(1, 0, 9)])
    with pytest.raises(InputError, match="v_cache must be"):
        backend("packed_attention", *rows, k.to(torch.float8_e5m2), v, **index)
