"""Which kernel each attention call of a model reaches on a GPU, and what happens where Triton does not run."""

import warnings

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uqkernels as uq
from tests.ops.attention_cases import inputs, int32, random_mask
from tests.ops.harness import assert_accurate, rand, randn, scattered
from tests.ops.packed_cases import packed_inputs
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from uqkernels import ops
from uqkernels.hf.backend import Call
from uqkernels.hf.mask import Mask, make_mask
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.ops import _dispatch, _reference, flash
from uqkernels.ops._options import AttentionOptions, PackedOptions
from uqkernels.ops.operators import attention, linear_token_stats, packed_attention

pytestmark = pytest.mark.smoke


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize(("batch", "masked"), [(1, False), (1, True), (7, True)], ids=["plain", "masked", "not split"])
def test_the_layers_of_a_step_repeat_the_first_ones_triton_launches(gpu_route, monkeypatch, batch, masked):
    planned = spy(monkeypatch, _dispatch.load("triton"), "repeatable_attention")
    flashed = spy(monkeypatch, flash, "_pytorch_flash")
    key_mask = random_mask(batch, 70, 0.3) if masked else None
    mask = Mask((batch, 1, 1, 70), torch.float16, torch.device("cpu"), key_mask=key_mask)
    mass, expected_mass, found, expected = torch.zeros(6, batch, 70), torch.zeros(6, batch, 70), [], []
    for layer in range(6):
        q, (k, v) = randn(batch, 2, 1, 16, seed=layer).half(), randn(2, batch, 1, 70, 16, seed=9 + layer).half()
        k = scattered(k) if layer == 5 else k
        own, theirs = (x[layer] if layer % 2 else None for x in (mass, expected_mass))
        found.append(Call(layer, q, k, v, mask, 0.3).run(own))
        expected.append(ops.attention(q, k, v, key_mask=key_mask, scale=0.3, mass=theirs, backend="reference"))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    torch.testing.assert_close(mass, expected_mass)
    assert (len(planned), len(flashed)) == ((2, 0) if masked else (1, 3))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [(0, 0, 0), (0, 5, 5)])
@torch.no_grad()
def test_a_padded_or_static_prefill_goes_to_flash_attention(gpu_route, monkeypatch, padding, static):
    ids, present = (rand(3, 70) * 87).long() + 3, torch.arange(70) >= torch.tensor(padding)[:, None]
    exact = tiny.build("llama", "eager")(ids, present).logits
    plain = tiny.build("llama", "eager", dtype=torch.float16)(ids, present).logits
    model, flashed = tiny.build("llama", dtype=torch.float16), spy(monkeypatch, flash, "_pytorch_flash")
    cache = hf.StaticCache(model.config, max_cache_len=96) if static else None
    logits = model(ids, present, **{CACHE: cache}).logits
    assert_accurate(logits[present], exact[present].double(), plain[present])
    assert [k.shape[::2] for _, k, _, _ in flashed] == 4 * ([(1, 70), (2, 65)] if any(padding) else [(3, 70)])


@pytest.mark.parametrize("hidden", [slice(0, 3), slice(0, 20), slice(0, 80), slice(30, 32), slice(75, 80)])
def test_rows_after_a_prefix_see_what_their_mask_says(gpu_route, monkeypatch, hidden):
    monkeypatch.setitem(_dispatch._PREFERENCE, "cpu", ("reference", "triton"))
    present, (q, k, v) = torch.ones(2, 80, dtype=torch.bool), inputs(2, 2, 1, 70, 96, 16)
    present[1, hidden] = False
    mask = make_mask(2, 70, 96, torch.tensor(10), attention_mask=present)
    assert (mask.filled is not None) == (hidden.start == 0)
    expected = ops.attention(q, k, v, key_mask=mask.key_mask, kv_len=int32([80, 80]), scale=0.3, backend="reference")
    torch.testing.assert_close(Call(0, q, k, v, mask, 0.3).run(), expected)


def no_compiler(monkeypatch, launch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)


def no_python_headers(monkeypatch, launch):
    monkeypatch.setattr(launch, "chip", lambda device: open("Python.h"))  # noqa: SIM115


def chip_of(capability):
    return lambda monkeypatch, launch: monkeypatch.setattr(launch, "chip", lambda _: launch.Chip(capability, 40, 65536))


def no_triton(monkeypatch, launch):
    load = _dispatch.load
    monkeypatch.setattr(_dispatch, "load", lambda name: None if name == "triton" else load(name))


@pytest.mark.parametrize(
    ("machine", "reason", "family"),
    [
        (no_compiler, "install gcc", "llava"),
        (no_python_headers, "Python.h", "llava_next"),
        (chip_of(75), "compute capability", "gemma3"),
        (chip_of(0), "NVIDIA", "qwen3_vl"),
        (no_triton, "not installed", "smolvlm"),
    ],
    ids=["no compiler", "no headers", "sm_75", "ROCm", "Windows"],
)
def test_without_tritons_kernels_only_the_mass_leaves_sdpa(gpu_route, monkeypatch, machine, reason, family):
    machine(monkeypatch, _dispatch.load("triton")._launch)
    _dispatch._warn_once.cache_clear()
    dense, packed = (spy(monkeypatch, op, "pieces") for op in (attention, packed_attention))
    monkeypatch.setattr(_reference, "PIECE", 1000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        answers = uq.generate(tiny.build(family), tiny.batch(family, (1, 2)), CONFIG, max_new_tokens=3)
    assert [reason in str(own.message) for own in caught if "uqkernels" in str(own.message)] == [True]
    assert dense and packed and all(args[-1].mass is not None for args in dense + packed)
    assert_defined(answers, family, (1, 2))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not func.is_view]
        self.elements = max([self.elements, *sizes])
        return result


def test_the_temporaries_are_bounded_for_a_long_prompt():
    """LLaVA-NeXT's 2,950 tokens, for which one matrix of scores has 278 million elements."""
    q, weight = torch.empty(1, 32, 2950, 128, device="meta"), torch.empty(151936, 4096, device="meta")
    rows, index = q[0].transpose(0, 1), torch.empty(2, dtype=torch.int32, device="meta")
    mass = torch.empty(1, 2950, device="meta")
    with Largest() as largest:
        attention.pieces(q, q, q, AttentionOptions(0.1, mass=mass))
        packed_attention.pieces(*[rows[:300]] * 3, q, q, PackedOptions(0.1, index, index[:1], index[:1], mass=mass))
        linear_token_stats.pieces(weight[:200], weight, None, None, None)
    assert largest.elements <= _reference.PIECE


@pytest.mark.parametrize("piece", [1, 700, 5000])
def test_the_pieces_add_up_to_the_reference(monkeypatch, piece):
    monkeypatch.setitem(_dispatch._PREFERENCE, "cpu", ("pieces",))
    monkeypatch.setattr(_dispatch, "triton_runs", lambda device: False)
    monkeypatch.setattr(_reference, "PIECE", piece)
    (q, k, v), (own, index) = inputs(3, 2, 2, 9, 24, 8), packed_inputs([(5, 0, 20), (1, 1, 0), (12, 1, 9)])
    pages, table = randn(2, 7, 8, 2, 8), int32([[0, 1, 2], [3, 3, -1], [6, 5, 4]])
    dense = {"key_mask": random_mask(3, 24, 0.3), "kv_len": int32([24, 4, 99]), "row_weight": rand(3, 9)}
    hidden, weight, targets = randn(9, 8), randn(200, 8), torch.arange(9)

    def results(backend):
        mass, lines, on = torch.zeros(3, 24), torch.zeros(2, own[3].shape[2]), {"backend": backend}
        found = [ops.attention(q, k, v, **dense, window=7, mass=mass, return_lse=True, **on)]
        found.append(ops.attention(q, *pages, **dense, block_table=table, causal=False, mass=mass, **on))
        ops.attention_mass(q, k, found[0][1], mass, **dense, window=7, **on)
        spans = {"mass": lines, "mass_rows": int32([[1, 9], [7, 16]])}
        found.append(ops.packed_attention(*own, **index, **spans, window=11, return_lse=True, **on))
        found.append(ops.linear_token_stats(hidden, weight, targets, bias=weight[:, 0], softcap=3.0, **on))
        return found, mass, lines, ops.token_stats(hidden @ weight.T, targets, **on)

    torch.testing.assert_close(results(None), results("reference"))
