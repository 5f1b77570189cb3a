"""What the shared suite cannot reach: each tile and split that a chip may get, huge offsets, and CUDA graphs."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from tests.ops.attention_cases import check_attention, inputs, int32, random_mask
from tests.ops.harness import Backend, assert_same_bits, rand, randn
from tests.ops.packed_cases import check_packed, packed_inputs
from uqkernels import UnsupportedError, ops

pytest.importorskip("triton")

GPU = torch.cuda.is_available()
triton = Backend("triton", "cuda" if GPU else "cpu")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture
def multiprocessors(monkeypatch):
    """Makes the launchers plan for a chip of another size."""

    def pretend(count):
        for name in ("attention", "packed_attention", "token_stats", "linear_token_stats"):
            module = importlib.import_module(f"uqkernels.ops.triton.{name}")
            chip = module.chip(torch.device(triton.device))._replace(multiprocessors=count)
            monkeypatch.setattr(module, "chip", lambda device, chip=chip: chip)

    return pretend


@pytest.mark.parametrize("mass", ["summed", "per head"])
def test_decode_in_an_h100s_many_shares(multiprocessors, mass):
    multiprocessors(132)
    q, k, v = inputs(1, 1, 7, 1, 600, 80, torch.bfloat16)
    options = {"key_mask": random_mask(1, 600), "kv_len": int32([531]), "sinks": rand(7)}
    check_attention(triton, q, k, v, mass=mass, **options)


def test_more_shares_than_keys_in_a_nearly_empty_cache(multiprocessors):
    multiprocessors(132)
    check_attention(triton, *inputs(1, 1, 2, 1, 300, 64, torch.float16), kv_len=int32([3]))


@pytest.mark.parametrize("rows", [1, 9, 150], ids="{}rows".format)
def test_one_share_and_the_largest_tile(multiprocessors, rows):
    multiprocessors(1)
    q, k, v = inputs(2, 1, 3, rows, 170, 64, torch.bfloat16)
    check_attention(triton, q, k, v, key_mask=random_mask(2, 170), window=100, row_weight=rand(2, rows))


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("count", [1, 40], ids=["one share and the largest tile", "many shares"])
def test_packed_tiles_and_shares(multiprocessors, count, window):
    multiprocessors(count)
    tensors, index = packed_inputs([(90, 0, 170), (3, 1, 2)], 1, 3, 170, 16, torch.bfloat16)
    masks = {"key_mask": random_mask(2, 170), "row_mask": rand(93) > 0.2}
    check_packed(triton, tensors, **index, **masks, window=window, sinks=rand(3), max_rows=90)


def test_a_group_wider_than_a_tile_keeps_its_fused_mass():
    check_attention(triton, *inputs(1, 1, 71, 1, 90, 64, torch.bfloat16), window=50)


@pytest.mark.parametrize("window", [2**31 - 1, 2**31, sys.maxsize])
@pytest.mark.parametrize("rows", [6, 40], ids="{}rows".format)
def test_a_window_at_the_limits_of_its_integers(window, rows):
    check_attention(triton, *inputs(1, 1, 1, rows, 40, 16), window=window, kv_len=int32([2]))
    positions = int32([[-(2**31), 2**31 - 1, 0, -1] * 10])
    check_attention(triton, *inputs(1, 1, 1, rows, 40, 16), window=window, positions=positions)


def test_a_program_takes_several_tiles_of_the_vocabulary(multiprocessors):
    multiprocessors(1)
    hidden, weight = randn(130, 24, dtype=torch.bfloat16), randn(1300, 24, dtype=torch.bfloat16, seed=1)
    targets = torch.arange(130) * 10
    expected = ops.token_stats(hidden.float() @ weight.float().T, targets, backend="reference")
    torch.testing.assert_close(triton("linear_token_stats", hidden, weight, targets), expected)


def test_more_parts_than_the_join_has_lanes():
    from uqkernels.ops.triton._entropy import join_parts

    logits = 3 * randn(2, 700)
    # Each logit is a part: its own peak, a total of 1 and a moment of 0. The target is token 600.
    picked = logits * (torch.arange(700) == 600)
    parts = torch.stack([logits, torch.ones_like(logits), torch.zeros_like(logits), picked], dim=1)
    expected = ops.token_stats(logits, torch.tensor([600, 600]), backend="reference")
    torch.testing.assert_close([x.cpu() for x in join_parts(parts.to(triton.device))], list(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rows_shorter_than_a_vector_at_every_alignment(dtype):
    for vocabulary in (1, 3, 9, 17):
        logits, targets = randn(8, vocabulary, dtype=dtype), torch.arange(8) % vocabulary
        expected = ops.token_stats(logits, targets, backend="reference")
        torch.testing.assert_close(triton("token_stats", logits, targets), expected)


def spread(x, axis):
    """`x` with its three slices along `axis` 2**30 elements apart. The gaps are never touched."""
    dense = x.movedim(axis, 0).contiguous()
    buffer = torch.empty(2**31 + dense[0].numel(), dtype=x.dtype, device=triton.device)
    return buffer.as_strided(dense.shape, (2**30, *dense.stride()[1:])).copy_(dense).movedim(0, axis)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("paged", [False, True], ids=["plain", "paged"])
def test_attention_offsets_beyond_32_bits(axis, paged):
    x = randn(3, 3, 3, 3, dtype=torch.bfloat16).to(triton.device)
    table = int32([[2], [0], [1]]).to(triton.device) if paged else None

    def run(x):
        mass = torch.zeros(3, 3, device=x.device)
        out, lse = ops.attention(x, x, x, block_table=table, return_lse=True, backend="triton")
        ops.attention_mass(x, x, lse, mass, block_table=table, backend="triton")
        return out, lse, mass

    torch.testing.assert_close(run(spread(x, axis)), run(x))


@pytest.mark.parametrize("axis", range(4))
def test_packed_offsets_beyond_32_bits(axis):
    x = randn(3, 3, 3, 3, dtype=torch.bfloat16).to(triton.device)
    index = {"row_starts": [0, 2, 3], "sequence": [2, 1], "prefix_len": [3, 3]}
    index = {name: int32(values).to(x.device) for name, values in index.items()}

    def run(x):
        rows, mass = x[:, :, 0] if axis != 2 else x[0], torch.zeros(2, 3, device=x.device)
        return ops.packed_attention(rows, rows, rows, x, x, **index, mass=mass, backend="triton"), mass

    torch.testing.assert_close(run(spread(x, axis)), run(x))


@pytest.mark.parametrize("axis", range(2))
def test_other_offsets_beyond_32_bits(axis):
    x = randn(3, 3, dtype=torch.bfloat16).to(triton.device)
    targets = torch.tensor([2, 0, 1], device=x.device)

    def run(x):
        return (
            *ops.token_stats(x, targets, backend="triton"),
            *ops.linear_token_stats(x, x, targets, backend="triton"),
            ops.topk_mask(x, torch.ones(3, 3, dtype=torch.bool, device=x.device), 0.7, backend="triton"),
            *ops.beam_rerank(x[None], targets.expand(1, 3, 3), 0.0, backend="triton"),
        )

    torch.testing.assert_close(run(spread(x, axis)), run(x))


def test_a_head_too_large_is_refused():
    with pytest.raises(UnsupportedError, match="the most is 256"):
        triton("attention", *inputs(1, 1, size=264))


def run_python(code, interpret):
    environment = {**os.environ, "TRITON_INTERPRET": interpret}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.smoke
def test_bfloat16_is_right_in_the_bare_interpreter():
    code = """
import torch
from tests.ops.attention_cases import check_attention, inputs
from tests.ops.harness import Backend
triton = Backend("triton", "cpu")
check_attention(triton, *inputs(1, 1, rows=3, keys=20, dtype=torch.bfloat16))
# The mean of these is 1 + 0.75 / 128, which rounds up and would be truncated to 1.
v = torch.tensor([1, 1 + 2**-7, 1 + 2**-7, 1 + 2**-7]).bfloat16().view(1, 1, 4, 1)
print(triton("attention", 0 * v[:, :, :1], v, v).item())
"""
    assert float(run_python(code, interpret="1")) == 1 + 2**-7


def test_without_the_interpreter_cpu_tensors_are_refused():
    code = """
import pytest, torch
from uqkernels import UnsupportedError, ops
with pytest.raises(UnsupportedError, match="TRITON_INTERPRET=1"):
    ops.token_stats(torch.zeros(1, 4), backend="triton")
"""
    run_python(code, interpret="0")


def decode_step():
    """Every op in a row, as a function of a cache's filled length."""
    q, k, v = (x.to(triton.device) for x in inputs(2, 2, 7, 1, 300, 64, torch.bfloat16))
    weight = randn(1100, 64, dtype=torch.bfloat16).to(q.device)
    spans = torch.zeros(2, 14, 1, dtype=torch.int32, device=q.device)

    counting = torch.arange(3, dtype=torch.int32, device=q.device)

    def step(kv_len):
        on, mass = {"backend": "triton"}, torch.zeros(2, 300, device=q.device)
        out, lse = ops.attention(q, k, v, kv_len=kv_len, mass=mass, return_lse=True, **on)
        ops.attention_mass(q, k, lse, mass, kv_len=kv_len, **on)
        entropy = ops.linear_token_stats(out, weight, **on).entropy
        core, ranked = ops.topk_mask(mass, mass > 0, 0.6, **on), ops.beam_rerank(entropy, spans, 3.0, **on)
        rows = [x[:, :, 0] for x in (q, k, v)]
        packed = ops.packed_attention(
            *rows, k, v, row_starts=counting, sequence=counting[:2], prefix_len=kv_len, key_mask=~core, mass=mass, **on
        )
        return out, packed, mass, core, ops.token_stats(mass, **on).entropy, *ranked

    return step


@needs_gpu
def test_a_cuda_graph_follows_kv_len_and_repeats_its_bits():
    step, kv_len = decode_step(), int32([1, 1]).cuda()
    step(kv_len)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(kv_len)
    for lengths in [[300, 17], [5, 299]] * 20:
        kv_len.copy_(int32(lengths))
        graph.replay()
        assert_same_bits(captured, step(kv_len))


def test_no_op_reads_a_value_on_the_host(monkeypatch):
    step, kv_len = decode_step(), int32([40, 17]).to(triton.device)
    expected = step(kv_len)

    def waits(*_):
        raise AssertionError("this would wait for the device")

    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"):
            patch.setattr(torch.Tensor, name, waits)
        again = step(kv_len)
    assert_same_bits(again, expected)


@needs_gpu
def test_more_sequences_than_a_grids_second_axis_holds():
    q, k, v = (x.cuda() for x in inputs(70_000, 1, 1, 1, 5, 16))
    torch.testing.assert_close(*(ops.attention(q, k, v, backend=name) for name in ("triton", "reference")))
