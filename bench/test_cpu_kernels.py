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
from bench.packings import PACKINGS, PackedCall
from uqkernels import ops


def save(case, row, target, file="cpu_kernels", **more):
    record(file, case, **row, target_speedup=target, met=row["speedup"] >= target, **more)


def assert_stats(stats, logits, targets):
    for got, exact in zip(stats, entropy_formula(logits[-4:], targets[-4:]), strict=True):
        torch.testing.assert_close(got[-4:], exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_token_stats(race, dtype):
    logits, targets = noise(128, 151936, dtype=DTYPES[dtype], spread=3), torch.arange(128)
    compiled = torch.compile(entropy_formula, dynamic=False)
    assert_stats(ops.token_stats(logits, targets, backend="cpu"), logits, targets)
    forms = {"ours": ops.token_stats, "torch.compile": compiled}
    seconds = race(in_turn(forms, [(logits, targets)], 1) | plain_read(), rounds=15)
    save(f"token_stats, 128 x 151936, {dtype}", compare(seconds, logits.nbytes), 3)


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
def test_linear_token_stats(race, rows, vocabulary):
    hidden, weight, targets = noise(rows, 1024), noise(vocabulary, 1024, spread=0.1), torch.arange(rows)
    forms = {
        "ours": lambda: ops.linear_token_stats(hidden, weight, targets, backend="cpu"),
        # Our own entropy is the fastest and smallest that could follow the product.
        "matmul, token_stats": lambda: ops.token_stats(hidden @ weight.T, targets),
    }
    assert_stats(forms["ours"](), hidden[-4:] @ weight.T, targets)
    seconds = race({name: timed(form) for name, form in forms.items()}, rounds=3 if rows > 32 else 7)
    peaks = {name: peak_bytes(form) for name, form in forms.items()}
    share = peaks["ours"] / peaks["matmul, token_stats"]
    save(f"linear_token_stats, {rows} x 1024 x {vocabulary}", compare(seconds), 1, peak_bytes=peaks, memory_share=share)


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
def test_decode_with_mass(race, cache):
    step, q, caches = decode(1)
    forms = in_turn({"ours": step, **sdpa_forms(q, 4)}, caches if cache == "cold" else caches[:1], calls=20)
    bytes_read = 2 * caches[0][0].nbytes if cache == "cold" else None
    save(f"decode with mass, {cache} cache", compare(race(forms | plain_read(), rounds=15), bytes_read), 1.2)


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
    save(case, compare(seconds), 1.5, gather_seconds=reading, gather_speedup=reading["all"] / reading["visible"])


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
