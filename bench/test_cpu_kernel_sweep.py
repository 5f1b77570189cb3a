"""The CPU kernels at real models' shapes, on cold inputs. Writes `results/cpu_kernel_sweep.json`."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from bench.cpu_kernels import DTYPES, cold, compare, entropy_formula, in_turn, noise, plain_read, record, sdpa_forms
from uqkernels import ops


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

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("model", MODELS)]


@pytest.fixture
def sweep(race, model, dtype):
    """Races `forms` over `inputs`, and records the case. `bytes_read` is None where arithmetic is the limit."""

    def run(op, batch, forms, inputs, bytes_read=None, calls=None, rounds=5):
        calls = calls or (1 if bytes_read is None else max(1, min(20, (32 << 20) // bytes_read)))
        seconds = race(in_turn(forms, inputs, calls) | ({} if bytes_read is None else plain_read()), rounds)
        labels = {"op": op, "model": model, "dtype": dtype, "batch": batch}
        record("cpu_kernel_sweep", f"{op}, {model}, {dtype}, batch {batch}", **labels, **compare(seconds, bytes_read))

    return run


def assert_close(got, expected):
    tolerance = 1e-4 if expected.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got.float(), expected.float(), rtol=tolerance, atol=tolerance)


def attention_inputs(shape, batch, rows, dtype):
    caches = cold(2, batch, shape.kv_heads, shape.keys, shape.size, dtype=DTYPES[dtype])
    return noise(batch, shape.heads, rows, shape.size, dtype=DTYPES[dtype]), [tuple(pair) for pair in caches]


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_decode_with_mass(sweep, model, dtype, batch):
    shape = MODELS[model]
    q, caches = attention_inputs(shape, batch, 1, dtype)
    mass, expected_mass = torch.zeros(batch, shape.keys), torch.zeros(1, shape.keys)
    forms = {"ours": functools.partial(ops.attention, q, mass=mass, backend="cpu"), **sdpa_forms(q, shape.kv_heads)}
    k, v = caches[-1]
    expected = ops.attention(q[-1:], k[-1:], v[-1:], mass=expected_mass, backend="reference")
    assert_close(forms["ours"](k, v)[-1:], expected)
    assert_close(mass[-1:], expected_mass)
    sweep("decode with mass", batch, forms, caches, 2 * k.nbytes, rounds=5 if batch == 1 else 3)


def test_prefill(sweep, model, dtype):
    q, caches = attention_inputs(MODELS[model], 1, MODELS[model].keys, dtype)
    forms = {
        "ours": functools.partial(ops.attention, q, backend="cpu"),
        "sdpa": functools.partial(F.scaled_dot_product_attention, q, is_causal=True, enable_gqa=True),
    }
    assert_close(forms["ours"](*caches[-1]), forms["sdpa"](*caches[-1]))
    sweep("prefill", 1, forms, caches, rounds=3)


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


@pytest.mark.parametrize("batch", [1, 8, 32])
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
    sweep("linear_token_stats", batch, forms, [()], weight.nbytes, rounds=3)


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
