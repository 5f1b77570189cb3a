"""Windows, soft-capping, sinks and paged caches, in both attention ops."""

import pytest
import torch

from tests.ops.attention_cases import both_ops, check_attention, every_row_count, inputs, int32, random_mask
from tests.ops.harness import rand, randn, scattered


@both_ops
@every_row_count
@pytest.mark.parametrize("window", [1, 37, 2**40])
def test_window(backend, check, rows, window):
    q, k, v = inputs(2, 1, rows=rows, keys=200)
    check(backend, q, k, v, window=window, key_mask=random_mask(2, 200, 0.2), kv_len=int32([200, 131]))


@both_ops
@every_row_count
@pytest.mark.parametrize("order", ["ascending", "shuffled"])
def test_window_counts_original_positions(backend, check, rows, order):
    positions = rand(2, 400).argsort()[:, :150].int()
    if order == "ascending":
        positions = positions.sort().values
    q, k, v = inputs(2, 1, rows=rows, keys=150)
    check(backend, q, k, v, window=50, positions=positions, kv_len=int32([150, 99]))


@both_ops
@every_row_count
@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_softcap(backend, check, rows, softcap):
    check(backend, *inputs(1, 1, rows=rows), softcap=softcap, key_mask=random_mask(1, 90))


@both_ops
@every_row_count
def test_sinks(backend, check, rows):
    sinks = torch.tensor([-torch.inf, 0.5, 6.0, 60.0])
    check(backend, *inputs(rows=rows), sinks=sinks, kv_len=int32([90, 0]), mass="per head")


def paged_cache(layout, pages, page_size, dtype, kv_heads=2, size=64):
    """k and v as views [pages, page_size, Hkv, D] of one buffer, in the layouts that vLLM has used."""
    if layout == "tokens outside heads":
        return randn(pages, page_size, kv_heads, 2 * size, dtype=dtype).split(size, -1)
    if layout == "heads outside tokens":
        return randn(pages, kv_heads, page_size, 2 * size, dtype=dtype).transpose(1, 2).split(size, -1)
    if layout == "layers interleaved":
        return randn(pages, 3, page_size, kv_heads, 2 * size, dtype=dtype)[:, 1].split(size, -1)
    if layout == "k then v":
        return randn(2, pages, page_size, kv_heads, size, dtype=dtype).unbind(0)
    assert layout == "k and v by page"
    return randn(pages, 2, page_size, kv_heads, size, dtype=dtype).unbind(1)


def shuffled_pages(batch, blocks):
    return rand(batch * blocks).argsort().view(batch, blocks).int()


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "layout",
    ["tokens outside heads", "heads outside tokens", "layers interleaved", "k then v", "k and v by page"],
)
def test_paged_layouts(backend, rows, layout):
    q = inputs(rows=rows, dtype=torch.bfloat16)[0]
    k, v = paged_cache(layout, 13, 16, torch.bfloat16)
    check_attention(backend, q, k, v, block_table=shuffled_pages(2, 5), kv_len=int32([80, 43]))


@both_ops
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("page_size", [1, 3, 64])
def test_page_sizes_with_the_mask_in_logical_order(backend, check, rows, page_size):
    blocks = 128 // page_size
    k, v = paged_cache("k then v", 2 * blocks, page_size, torch.float32, kv_heads=1)
    key_mask, table = random_mask(2, blocks * page_size), scattered(shuffled_pages(2, blocks))
    check(backend, inputs(2, 1, rows=rows)[0], k, v, block_table=table, key_mask=key_mask, mass="per head")


@both_ops
@every_row_count
def test_page_numbers_out_of_range_hide_their_keys(backend, check, rows):
    k, v = paged_cache("tokens outside heads", 6, 16, torch.float32)
    table = int32([[2, -1, 5, 6, 1], [2**31 - 1, 3, -(2**31), 3, 4]])
    check(backend, inputs(rows=rows)[0], k, v, block_table=table, kv_len=int32([1000, 70]))


def test_beams_that_share_pages(backend):
    k, v = paged_cache("k then v", 60, 1, torch.float32)
    table = (60 * rand(5, 20)).int()
    check_attention(backend, inputs(batch=5)[0], k, v, block_table=table, causal=False, mass=None)


@pytest.mark.smoke
@both_ops
@every_row_count
def test_every_feature_at_once(backend, check, rows):
    k, v = paged_cache("tokens outside heads", 14, 16, torch.float16)
    check(
        backend, inputs(rows=rows, dtype=torch.float16)[0], k, v,
        block_table=shuffled_pages(2, 7), key_mask=random_mask(2, 112, 0.3), kv_len=int32([112, 75]),
        window=40, positions=rand(2, 112).add(1).round().cumsum(1).int(), softcap=5.0, sinks=3 * rand(4),
        row_weight=rand(2, rows), scale=0.2,
    )  # fmt: skip
