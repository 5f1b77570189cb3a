import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.attention_cases import both_ops, check_attention, every_row_count, inputs, int32, random_mask
from tests.ops.harness import DTYPES, assert_same_bits, every_dtype, rand, scattered, seeded


@pytest.mark.smoke
@every_dtype
@every_row_count
def test_knockout_with_mass(backend, dtype, rows):
    q, k, v = inputs(rows=rows, dtype=dtype)
    check_attention(backend, q, k, v, key_mask=random_mask(2, 90), kv_len=int32([90, 77]))


@seeded(30)
@given(data=st.data())
def test_any_shape_and_options(backend, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    batch, rows, keys = one_of(1, 2, 3), one_of(1, 2, 3, 8, 17, 33, 65), one_of(1, 7, 31, 64, 65, 129, 200)
    kv_heads, group = one_of((1, 1), (2, 1), (1, 7), (2, 3))
    q, k, v = inputs(batch, kv_heads, group, rows, keys, one_of(64, 80, 96, 128, 256), one_of(*DTYPES))
    causal = one_of(True, False)
    check_attention(
        backend, q, k, v,
        causal=causal,
        mass=one_of("summed", "per head", None),
        key_mask=one_of(None, random_mask(batch, keys, 0.2), random_mask(batch, keys, 0.9)),
        kv_len=one_of(None, int32([data.draw(st.integers(0, keys)) for _ in range(batch)])),
        row_weight=one_of(None, rand(batch, rows).round(decimals=1)),
        scale=one_of(None, 0.05),
        window=one_of(None, None, 1, 20) if causal else None,
        softcap=one_of(None, None, 3.0),
        sinks=one_of(None, None, 4 * rand(kv_heads * group)),
    )  # fmt: skip


@pytest.mark.parametrize("size", [1, 12, 72, 80, 96, 128, 256])
@pytest.mark.parametrize("rows", [1, 40])
def test_head_sizes(backend, size, rows):
    check_attention(backend, *inputs(1, 1, 3, rows, 45, size, torch.bfloat16))


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 8, 20])
def test_heads_in_a_group(backend, group):
    check_attention(backend, *inputs(1, 2, group, 1, 70), mass="per head")


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("mass", ["summed", "per head", None])
def test_long_cache(backend, rows, mass):
    q, k, v = inputs(1, 1, 7, rows, 1400, 128)
    check_attention(backend, q, k, v, key_mask=random_mask(1, 1400, 0.6), mass=mass)


@pytest.mark.parametrize("mass", ["summed", "per head", None])
def test_left_padded_prefill(backend, mass):
    key_mask = torch.arange(300) >= torch.tensor([[0], [141]])
    check_attention(backend, *inputs(2, 1, 2, 300, 300), key_mask=key_mask, mass=mass)


@pytest.mark.smoke
@every_row_count
def test_one_key(backend, rows):
    q, k, v = inputs(rows=rows, keys=1)
    out, _ = check_attention(backend, q, k, v, causal=False)
    torch.testing.assert_close(out, v.repeat_interleave(2, dim=1).expand_as(out))


@every_row_count
def test_diagonal_is_aligned_bottom_right(backend, rows):
    """With equal scores a row's lse counts its keys."""
    q, k, v = inputs(1, 1, 1, rows)
    _, lse = backend("attention", torch.zeros_like(q), k, v, kv_len=int32([80]), return_lse=True)
    assert lse.exp().round().flatten().tolist() == list(range(81 - rows, 81))


@both_ops
@every_row_count
def test_rows_that_see_nothing(backend, check, rows):
    key_mask = torch.ones(3, 90, dtype=torch.bool)
    key_mask[0], key_mask[1, :88] = False, False
    check(backend, *inputs(3, 1, rows=rows), key_mask=key_mask, kv_len=int32([90, 90, 2]))


@both_ops
@every_row_count
def test_kv_len_out_of_range_is_clamped(backend, check, rows):
    check(backend, *inputs(4, 1, 1, rows), kv_len=int32([-(2**31), 0, 91, 2**31 - 1]))


@both_ops
@every_row_count
@pytest.mark.parametrize("mass", ["summed", "per head"])
def test_a_row_of_weight_zero_adds_nothing_even_nan(backend, check, rows, mass):
    q, k, v = inputs(rows=rows)
    row_weight = rand(2, rows) - 0.25
    row_weight[0, ::2] = 0
    q[0, :, ::2] = torch.nan
    check(backend, q, k, v, row_weight=row_weight, mass=mass)


@every_row_count
@pytest.mark.parametrize("scale", [4.0, 0.0, -0.2])
def test_extreme_scales(backend, rows, scale):
    check_attention(backend, *inputs(2, 2, 4, rows), scale=scale, mass=None)


@every_row_count
def test_scores_far_below_zero(backend, rows):
    q, k, v = inputs(1, 2, 4, rows)
    q[..., 0], k[..., 0] = -32, 32
    check_attention(backend, q, k, v, key_mask=random_mask(1, 90))


@every_row_count
def test_nan_in_a_visible_key_is_not_hidden(backend, rows):
    q, k, v = inputs(1, 1, rows=rows)
    k[0, 0, 3, 5] = torch.nan
    out, lse = backend("attention", q, k, v, return_lse=True)
    assert out.isnan().all()
    assert lse.isnan().all()


@pytest.mark.smoke
@every_row_count
def test_projection_layout_and_static_cache(backend, rows):
    q, k, v = inputs(rows=rows, keys=120, dtype=torch.float16)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)
    check_attention(backend, q, k[:, :, 7:100], v[:, :, 7:100], kv_len=int32([93, 80]))


@both_ops
@every_row_count
@pytest.mark.parametrize("mass", ["summed", "per head"])
def test_no_unit_stride_anywhere(backend, check, rows, mass):
    options = {
        "key_mask": random_mask(2, 90),
        "kv_len": int32([90, 81]),
        "row_weight": rand(2, rows),
        "positions": 2 * torch.arange(90, dtype=torch.int32).expand(2, 90),
        "sinks": rand(2),
    }
    options = {name: scattered(x) for name, x in options.items()}
    check(backend, *map(scattered, inputs(2, 1, rows=rows)), window=60, mass=mass, layout=scattered, **options)


@every_row_count
def test_cache_and_mask_expanded_over_the_batch(backend, rows):
    q, k, v = inputs(rows=rows)
    k, v, key_mask = k[:1], v[:1], random_mask(1, 90)
    shared = backend("attention", q, k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1), key_mask=key_mask.expand(2, -1))
    out, _ = check_attention(backend, q, k.repeat(2, 1, 1, 1), v.repeat(2, 1, 1, 1), key_mask=key_mask.repeat(2, 1))
    torch.testing.assert_close(shared, out)


@every_row_count
def test_same_bits_twice(backend, rows):
    q, k, v = inputs(1, 2, 3, rows, 300)

    def run():
        mass = torch.zeros(1, 300)
        return *backend("attention", q, k, v, mass=mass, return_lse=True), mass

    assert_same_bits(run(), run())


@pytest.mark.parametrize("shape", [{"batch": 0}, {"rows": 0}, {"keys": 0}], ids=str)
def test_empty(backend, shape):
    check_attention(backend, *inputs(**shape))
