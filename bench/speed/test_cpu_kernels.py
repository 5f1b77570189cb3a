"""The CPU kernels at real models' shapes, on cold inputs, each against the fastest fair baseline."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from bench.packings import PACKINGS, PackedCall
from bench.speed.cpu_kernels import (
    COLD_BYTES,
    DTYPES,
    cold,
    compare,
    entropy_formula,
    in_turn,
    noise,
    plain_read,
    record,
    sdpa_forms,
    timed,
)
from uqkernels import ops
from uqkernels.ops import cpu_layers


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    width: int
    vocabulary: int
    image_tokens: int
    keys: int


MODELS = {
    "LLaVA-1.5-7B": Shape(32, 32, 128, 4096, 32064, 576, 640),
    "Qwen2.5-VL-7B": Shape(28, 4, 128, 3584, 152064, 1296, 1400),
    "SmolVLM-256M": Shape(9, 3, 64, 576, 49280, 832, 920),
}


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture
def sweep(race, model, dtype):
    """Races `forms` over `inputs`, and records the case. `bytes_read` is None where arithmetic is the limit."""

    def run(op, batch, forms, inputs, bytes_read=None, calls=None):
        calls = calls or (1 if bytes_read is None else max(1, min(20, (32 << 20) // bytes_read)))
        seconds = race(in_turn(forms, inputs, calls) | ({} if bytes_read is None else plain_read()), rounds=5)
        record(op, f"{model}, batch {batch}", compare(seconds, bytes_read), dtype)

    return run


def assert_close(got, expected):
    tolerance = 1e-4 if expected.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got.float(), expected.float(), rtol=tolerance, atol=tolerance)


def attention_inputs(shape, batch, rows, dtype):
    caches = cold(2, batch, shape.kv_heads, shape.keys, shape.size, dtype=DTYPES[dtype])
    return noise(batch, shape.heads, rows, shape.size, dtype=DTYPES[dtype]), [tuple(pair) for pair in caches]


@pytest.mark.parametrize("batch", [1, 32])
def test_decode_with_mass(sweep, model, dtype, batch):
    shape = MODELS[model]
    q, caches = attention_inputs(shape, batch, 1, dtype)
    mass, expected_mass = torch.zeros(batch, shape.keys), torch.zeros(1, shape.keys)
    forms = {"ours": functools.partial(ops.attention, q, mass=mass, backend="cpu"), **sdpa_forms(q, shape.kv_heads)}
    k, v = caches[-1]
    expected = ops.attention(q[-1:], k[-1:], v[-1:], mass=expected_mass, backend="reference")
    assert_close(forms["ours"](k, v)[-1:], expected)
    assert_close(mass[-1:], expected_mass)
    sweep("decode with mass", batch, forms, caches, 2 * k.nbytes)


def test_prefill(sweep, model, dtype):
    q, caches = attention_inputs(MODELS[model], 1, MODELS[model].keys, dtype)
    forms = {
        "ours": functools.partial(ops.attention, q, backend="cpu"),
        "sdpa": functools.partial(F.scaled_dot_product_attention, q, is_causal=True, enable_gqa=True),
    }
    assert_close(forms["ours"](*caches[-1]), forms["sdpa"](*caches[-1]))
    sweep("prefill", 1, forms, caches)


def test_replay(sweep, model, dtype):
    """56 rows, with 60% of the image masked. SDPA is given a free copy of the visible keys, and no causal mask."""
    shape = MODELS[model]
    q, caches = attention_inputs(shape, 1, 56, dtype)
    key_mask = torch.ones(1, shape.keys, dtype=torch.bool)
    key_mask[0, 5 + noise(shape.image_tokens).argsort()[: int(0.6 * shape.image_tokens)]] = False
    visible = int(key_mask.sum())
    forms = {
        name: lambda k, v, form=form: form(k[:, :, :visible], v[:, :, :visible])
        for name, form in sdpa_forms(q, shape.kv_heads).items()
    }
    forms["ours"] = functools.partial(ops.attention, q, key_mask=key_mask, backend="cpu")
    assert_close(forms["ours"](*caches[-1]), forms["ours"](*caches[-1], backend="reference"))
    sweep("replay", 1, forms, caches, calls=2)


@functools.cache
def compiled_formula():
    return torch.compile(entropy_formula, dynamic=True)


@pytest.mark.parametrize("batch", [1, 32])
def test_token_stats(sweep, model, dtype, batch):
    targets = torch.arange(batch)
    inputs = [(x.detach(), targets) for x in cold(batch, MODELS[model].vocabulary, dtype=DTYPES[dtype])]
    forms = {
        "ours": functools.partial(ops.token_stats, backend="cpu"),
        "eager": entropy_formula,
        "torch.compile, dynamic": compiled_formula(),
    }
    assert_close(torch.stack(forms["ours"](*inputs[-1])), torch.stack(entropy_formula(*inputs[-1])))
    sweep("token_stats", batch, forms, inputs, inputs[0][0].nbytes)


@functools.lru_cache(maxsize=1)
def output_weight(model, dtype):
    shape = MODELS[model]
    return noise(shape.vocabulary, shape.width, dtype=DTYPES[dtype])


@pytest.mark.parametrize("batch", [1, 32])
def test_linear_token_stats(sweep, model, dtype, batch):
    weight = output_weight(model, dtype)
    hidden = noise(batch, weight.shape[1], dtype=weight.dtype, spread=3 * weight.shape[1] ** -0.5)
    forms = {
        "ours": lambda: ops.linear_token_stats(hidden, weight, backend="cpu"),
        "matmul, token_stats": lambda: ops.token_stats(F.linear(hidden, weight)),
    }
    logits = torch.cat([part.float() @ hidden[-1].float() for part in weight.split(512)])
    assert_close(forms["ours"]().entropy[-1], ops.token_stats(logits, backend="reference").entropy)
    sweep("linear_token_stats", batch, forms, [()], weight.nbytes)


@pytest.mark.parametrize("batch", [1, 32])
def test_topk_mask(sweep, model, dtype, batch):
    """The baseline is told the count, which is the same in every row here."""
    shape = MODELS[model]
    scores = noise(batch, shape.keys, dtype=DTYPES[dtype])
    eligible = (torch.arange(shape.keys) < shape.image_tokens).repeat(batch, 1)

    def by_topk():
        best = scores.where(eligible, -torch.inf).topk(int(0.6 * shape.image_tokens), sorted=False).indices
        return torch.zeros_like(eligible).scatter_(1, best, True)

    forms = {"ours": lambda: ops.topk_mask(scores, eligible, 0.6, backend="cpu"), "torch.topk": by_topk}
    assert torch.equal(forms["ours"](), ops.topk_mask(scores, eligible, 0.6, backend="reference"))
    sweep("topk_mask", batch, forms, [()], calls=10)


@pytest.mark.parametrize("batch", [1, 8])
def test_decode_with_hidden_keys(race, batch):
    q, caches = attention_inputs(MODELS["Qwen2.5-VL-7B"], batch, 1, "float32")
    key_mask, step = noise(batch, 1400).argsort() >= 840, functools.partial(ops.attention, q)
    forms = {"ours": functools.partial(step, key_mask=key_mask), "none hidden": step}
    assert_close(forms["ours"](*caches[0]), forms["ours"](*caches[0], backend="reference"))
    record("decode, 60% of the keys hidden", f"batch {batch}", compare(race(in_turn(forms, caches, 24 // batch), 15)))


@pytest.mark.parametrize("rows", [1, 8, 55, 287])
def test_linear(race, rows):
    """As a fused layer calls it, on a packed bfloat16 weight, against BLAS on the same values in float32."""
    x, weight = noise(rows, 1024), noise(2752, 1024, dtype=torch.bfloat16).float()
    packed, copies = cpu_layers.packed(weight, torch.bfloat16), range(2 * COLD_BYTES // (3 * weight.nbytes))
    weights = [(cpu_layers.BoundLinear([packed.clone()], [None], [2752]), weight.clone()) for _ in copies]
    forms = {"ours": lambda product, _: product(x), "BLAS": lambda _, plain: F.linear(x, plain)}
    torch.testing.assert_close(forms["ours"](*weights[0]), forms["BLAS"](*weights[0]), rtol=0, atol=1e-3)
    seconds = race(in_turn(forms, weights, calls=4), rounds=15)
    record("linear", f"{rows} x 1024 x 2752", compare(seconds))


def test_fixed_cost(race):
    """With two keys there is next to no arithmetic, so this is the cost of a call."""
    q, (k, v), mass = noise(1, 28, 1, 128), noise(2, 1, 4, 2, 128), torch.zeros(1, 2)
    forms = {"ours": lambda k, v: ops.attention(q, k, v, mass=mass), **sdpa_forms(q, 4)}
    torch.testing.assert_close(forms["ours"](k, v), forms["sdpa_gqa"](k, v))
    record("decode with mass, two keys", "", compare(race(in_turn(forms, [(k, v)], calls=500), rounds=31)))


@pytest.mark.parametrize("shape", [(8, 8, 128), (9, 3, 64)], ids="{0[0]} heads over {0[1]} of {0[2]}".format)
@pytest.mark.parametrize("name", PACKINGS)
def test_packed_attention(race, name, shape):
    torch.manual_seed(0)
    call = PackedCall(PACKINGS[name], shape, torch.randn)
    torch.testing.assert_close(call.results("cpu"), call.results("reference"))
    forms = {"ours": lambda: call.packed("cpu"), **call.baselines("cpu")}
    calls = max(1, 100 // sum(call.packing.lengths))
    seconds = race({label: timed(form, calls) for label, form in forms.items()}, rounds=11)
    case = "{}, {} heads over {} of {}".format(name, *shape)
    record("packed_attention", case, compare(seconds))


def vectorised_rerank(confidence, span_ids, threshold, reduce):
    """For span numbers below T. A minimum needs no spans, and a mean is two scatters."""
    if reduce == "min":
        lowest = confidence.masked_fill(span_ids < 0, torch.inf).amin(-1)
    else:
        bins = span_ids + 1
        means = confidence.new_full((*bins.shape[:2], bins.shape[2] + 1), torch.inf)
        lowest = means.scatter_reduce_(2, bins, confidence, "mean", include_self=False)[..., 1:].amin(-1)
    accepted, index = (lowest >= threshold).max(-1)
    return index, accepted, lowest


@pytest.mark.parametrize("reduce", ["min", "mean"])
@pytest.mark.parametrize("batch", [1, 32])
def test_beam_rerank(race, batch, reduce):
    confidence = noise(batch, 25, 20).sigmoid()
    span_ids = torch.full((batch, 25, 20), -1)
    span_ids[..., 2:4], span_ids[..., 9], span_ids[..., 14:17] = 0, 1, 2
    spans = span_ids.int()
    forms = {
        "ours": lambda: ops.beam_rerank(confidence, spans, 0.4, reduce, backend="cpu"),
        "pytorch": lambda: vectorised_rerank(confidence, span_ids, 0.4, reduce),
    }
    torch.testing.assert_close(tuple(forms["ours"]()), forms["pytorch"]())
    seconds = race({name: timed(form, 50) for name, form in forms.items()}, rounds=9)
    record("beam_rerank", f"{batch} x 25 x 20, {reduce}", compare(seconds))
