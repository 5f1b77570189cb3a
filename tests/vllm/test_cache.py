"""Reading a layer's cache in the GPU backends' layout, and in FP8, neither of which every CPU's vLLM can make."""

import functools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends.composite import create_composite_attention_backend

from uqkernels.errors import UnsupportedError
from uqkernels.vllm.device.cache import LayerCache

HEADS, SIZE, PAGE = 2, 32, 16
TYPES = {"auto": torch.float32, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def nearest(x, dtype):
    return x.to(dtype)


def cut_off(x, dtype):
    """Towards zero, as vLLM's CPU backend rounds."""
    low_bits = 23 + round(math.log2(torch.finfo(dtype).eps))
    return (x.view(torch.int32) >> low_bits << low_bits).view(torch.float32).to(dtype)


def write(layer, key, value, cache, slots, rounded=nearest):
    scaled = torch.cat([key / layer._k_scale_float, value / layer._v_scale_float], -1)
    cache[slots // PAGE, :, slots % PAGE] = rounded(scaled, TYPES.get(layer.kv_cache_dtype, key.dtype)).view(
        cache.dtype
    )


def make_layer(kind, writer=write, tokens_first=False):
    cache = torch.zeros(4, HEADS, PAGE, 2 * SIZE, dtype=torch.float32 if kind == "auto" else torch.uint8)
    scales = (1.0, 1.0) if kind == "auto" else (0.25, 0.5)
    return SimpleNamespace(
        kv_cache=cache.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else cache, kv_cache_dtype=kind,
        num_kv_heads=HEADS, head_size=SIZE, dtype=torch.float32, _k_scale_float=scales[0], _v_scale_float=scales[1],
        sliding_window=None, has_sink=False, attn_backend=SimpleNamespace(get_name=lambda: "OTHER"),
        impl=SimpleNamespace(do_kv_cache_update=writer, scale=0.2, logits_soft_cap=0),
    )  # fmt: skip


def assert_equals_float64(layer, rounded=nearest, query_scale=None):
    """20 cached tokens on two pages, and 18 new ones, which are more than a page too."""
    draw, dtype = torch.Generator().manual_seed(0), TYPES[layer.kv_cache_dtype]
    q, k, v = (torch.randn(rows, heads, SIZE, generator=draw) for rows, heads in ((18, 4), (38, HEADS), (38, HEADS)))
    slots = torch.tensor([*range(3 * PAGE, 4 * PAGE), *range(PAGE, PAGE + 4)])
    write(layer, k[:20], v[:20], layer.kv_cache, slots, rounded)
    ints = {"block_table": [[3, 1]], "row_starts": [0, 18], "sequence": [0], "prefix_len": [20]}
    segments = {name: torch.tensor(x, dtype=torch.int32) for name, x in ints.items()}
    cache, before = LayerCache(layer, 0, PAGE), layer.kv_cache.clone()
    if query_scale:
        layer._q_scale_float, q = query_scale, (q / query_scale).to(torch.float8_e4m3fn)
    found = cache.attend(q, k[20:], v[20:], max_rows=18, **segments)

    keys, values = (
        (rounded(x / scale, dtype).double() * scale).repeat_interleave(2, 1)
        for x, scale in ((k, layer._k_scale_float), (v, layer._v_scale_float))
    )
    scores = 0.2 * torch.einsum("thd,nhd->htn", q.double() * (query_scale or 1), keys)
    weights = scores.masked_fill(torch.arange(38) > torch.arange(20, 38)[:, None], -torch.inf).softmax(-1)
    torch.testing.assert_close(found, torch.einsum("htn,nhd->thd", weights, values).float(), atol=1e-5, rtol=1e-5)
    assert not cache.drift(k[:20], slots // PAGE, slots % PAGE).any()
    assert torch.equal(layer.kv_cache, before)


@pytest.mark.parametrize("rounded", [nearest, cut_off])
@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_attention_equals_float64_on_the_keys_as_they_are_stored(kind, tokens_first, rounded):
    assert_equals_float64(make_layer(kind, functools.partial(write, rounded=rounded), tokens_first), rounded)


def test_queries_that_the_layer_has_quantised():
    assert_equals_float64(make_layer("fp8"), query_scale=0.125)


def test_an_unknown_layout_is_refused():
    values_first = make_layer("auto", lambda layer, key, value, *rest: write(layer, value, key, *rest))
    with pytest.raises(UnsupportedError, match="the layout of OTHER's cache"):
        LayerCache(values_first, 0, PAGE)


def test_a_layer_whose_backend_wraps_two_others():
    """As Gemma 3 has on an H100. The wrapper is vLLM's own class."""
    layer = make_layer("auto")
    inner = mock.Mock(**vars(layer.impl))
    backends = [mock.MagicMock(forward_includes_kv_cache_update=False) for _ in range(2)]
    for backend in backends:
        backend.get_impl_cls.return_value = lambda: inner
    made = create_composite_attention_backend(*backends, name="A", backend_name="A", module="a", routing_policy=None)
    layer.impl = made.get_impl_cls()()
    assert not hasattr(layer.impl, "logits_soft_cap")
    assert_equals_float64(layer)
