"""The CPU kernels against their targets. The figures go to `results/`, and a miss is recorded, not raised."""

import ctypes
import re
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench.cpu_kernels import (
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
from bench.intervals import ratio
from bench.packings import PACKINGS, PackedCall
from uqkernels import ops
from uqkernels.ops import cpu_layers


def save(case, row, target, file="cpu_kernels", **more):
    record(file, case, **row, target_speedup=target, **more)


def floor(hardware, bytes_read, multiply_adds=0):
    """The least time that the hardware's limits allow."""
    return max(bytes_read / hardware["bytes"], 2 * multiply_adds / hardware["flops"])


def assert_stats(stats, logits, targets):
    for got, exact in zip(stats, entropy_formula(logits[-4:], targets[-4:]), strict=True):
        torch.testing.assert_close(got[-4:], exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_token_stats(race, hardware, dtype):
    logits, targets = noise(128, 151936, dtype=DTYPES[dtype], spread=3), torch.arange(128)
    compiled = torch.compile(entropy_formula, dynamic=False)
    assert_stats(ops.token_stats(logits, targets, backend="cpu"), logits, targets)
    forms = {"ours": ops.token_stats, "torch.compile": compiled}
    seconds = race(in_turn(forms, [(logits, targets)], 1) | plain_read(), rounds=31)
    goal = {"target_share": 0.6} if dtype == "bfloat16" else {}
    limit = floor(hardware, logits.nbytes)
    save(f"token_stats, 128 x 151936, {dtype}", compare(seconds, logits.nbytes), 3, **goal, floor_seconds=limit)


def peak_bytes(work):
    """How far the resident memory rises during `work`, which counts the C++ kernels' scratch too."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("rows", "vocabulary"), [(128, 151936), (32, 32064)])
def test_linear_token_stats(race, hardware, rows, vocabulary):
    hidden, weight, targets = noise(rows, 1024), noise(vocabulary, 1024, spread=0.1), torch.arange(rows)
    forms = {
        "ours": lambda: ops.linear_token_stats(hidden, weight, targets, backend="cpu"),
        # Our own entropy is the fastest and smallest that could follow the product.
        "matmul, token_stats": lambda: ops.token_stats(hidden @ weight.T, targets),
    }
    assert_stats(forms["ours"](), hidden[-4:] @ weight.T, targets)
    seconds = race({name: timed(form) for name, form in forms.items()}, rounds=5 if rows > 32 else 15)
    peaks = {name: peak_bytes(form) for name, form in forms.items()}
    share = peaks["ours"] / peaks["matmul, token_stats"]
    more = {"peak_bytes": peaks, "memory_share": share}
    limit = floor(hardware, weight.nbytes, rows * weight.numel())
    save(f"linear_token_stats, {rows} x 1024 x {vocabulary}", compare(seconds), 1, **more, floor_seconds=limit)


@pytest.mark.parametrize("rows", [1, 8, 55, 287])
def test_linear(race, hardware, rows):
    """As a fused layer calls it, on a packed bfloat16 weight, against BLAS on the same values in float32."""
    x, weight = noise(rows, 1024), noise(2752, 1024, dtype=torch.bfloat16).float()
    packed, copies = cpu_layers.packed(weight, torch.bfloat16), range(2 * COLD_BYTES // (3 * weight.nbytes))
    weights = [(cpu_layers.BoundLinear([packed.clone()], [None], [2752]), weight.clone()) for _ in copies]
    forms = {"ours": lambda product, _: product(x), "BLAS": lambda _, plain: F.linear(x, plain)}
    torch.testing.assert_close(forms["ours"](*weights[0]), forms["BLAS"](*weights[0]), rtol=0, atol=1e-3)
    seconds = race(in_turn(forms, weights, calls=4), rounds=15)
    limit = floor(hardware, packed.nbytes, rows * weight.numel())
    record("cpu_kernels", f"linear, {rows} x 1024 x 2752", **compare(seconds), floor_seconds=limit)


def test_fixed_cost(race):
    """With two keys there is next to no arithmetic, so this is the cost of a call."""
    q, (k, v), mass = noise(1, 28, 1, 128), noise(2, 1, 4, 2, 128), torch.zeros(1, 2)
    forms = {"ours": lambda k, v: ops.attention(q, k, v, mass=mass), **sdpa_forms(q, 4)}
    torch.testing.assert_close(forms["ours"](k, v), forms["sdpa_gqa"](k, v))
    save("decode with mass, two keys", compare(race(in_turn(forms, [(k, v)], calls=500), rounds=31)), 1)


def decode(batch, key_mask=None):
    """Our decode step with mass, 28 heads over 4 and 1400 keys of size 128, checked; its query; cold caches."""
    q, mass = noise(batch, 28, 1, 128), torch.zeros(2, batch, 1400)
    caches = [tuple(pair) for pair in cold(2, batch, 4, 1400, 128)]

    def step(k, v, backend="cpu", mass=mass[0]):
        return ops.attention(q, k, v, key_mask=key_mask, mass=mass, backend=backend)

    torch.testing.assert_close(step(*caches[0]), step(*caches[0], "reference", mass[1]))
    torch.testing.assert_close(mass[0], mass[1])
    return step, q, caches


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_decode_with_mass(race, hardware, cache):
    step, q, caches = decode(1)
    forms = in_turn({"ours": step, **sdpa_forms(q, 4)}, caches if cache == "cold" else caches[:1], calls=20)
    bytes_read = 2 * caches[0][0].nbytes if cache == "cold" else None
    row = compare(race(forms | plain_read(), rounds=31), bytes_read)
    limit = floor(hardware, bytes_read or 0, 2 * q.numel() * 1400)
    save(f"decode with mass, {cache} cache", row, 1.3, floor_seconds=limit)


@pytest.mark.parametrize("batch", [1, 8])
def test_decode_with_hidden_keys(race, batch):
    order = torch.rand(batch, 1400, generator=torch.Generator().manual_seed(0)).argsort()
    key_mask = order >= 840
    (step, _, caches), (full_step, _, _) = decode(batch, key_mask), decode(batch)

    def gather(mask):
        """Only adds up the keys and values that are visible: what the memory system makes of skipping."""
        rows = mask[:, None].expand(batch, 4, 1400).flatten().nonzero().view(4 * batch, -1)
        return lambda *cache: [F.embedding_bag(rows, x.view(-1, 128), mode="sum") for x in cache]

    forms = {"ours": step, "none hidden": full_step, "visible": gather(key_mask), "all": gather(order >= 0)}
    seconds = race(in_turn(forms, caches, calls=24 // batch), rounds=21)
    reading = {name: seconds.pop(name) for name in ("visible", "all")}
    case = f"decode with 60% of the keys hidden, cold cache, batch {batch}"
    save(case, compare(seconds), 1.5, gather_speedup=ratio(reading["all"], reading["visible"]).value)


@pytest.fixture
def processor_time():
    """Like `timed`, but it counts the processor time of a single thread, which other processes disturb little."""

    def seconds(work, calls):
        start = time.thread_time()
        for _ in range(calls):
            work()
        return (time.thread_time() - start) / calls

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda work, calls: lambda: seconds(work, calls)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(8, 8, 128), (9, 3, 64)], ids="{0[0]} heads over {0[1]} of {0[2]}".format)
@pytest.mark.parametrize("name", PACKINGS)
def test_packed_attention(race, processor_time, name, shape):
    torch.manual_seed(0)
    call = PackedCall(PACKINGS[name], shape, torch.randn)
    torch.testing.assert_close(call.results("cpu"), call.results("reference"))
    forms = {"ours": lambda: call.packed("cpu"), **call.baselines("cpu")}
    calls = max(1, 100 // sum(call.packing.lengths))
    seconds = race({label: processor_time(form, calls) for label, form in forms.items()}, rounds=11)
    case = "{}, {} heads over {} of {}".format(name, *shape)
    save(case, compare(seconds), 1, file="cpu_packed_attention")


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
    record("cpu_kernels", f"beam_rerank, {batch} x 25 x 20, {reduce}", **compare(seconds))
