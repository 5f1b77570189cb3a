"""The machine code of every kernel, compiled through its launcher for chips that need not be here.

Triton itself refuses a launch that needs more shared memory than the stub driver's chip has.
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.compiled import CASES, compile_case

pytest.importorskip("triton")

SMOKE = {(90, "decode-qwen"), (90, "replay"), (90, "stats-odd"), (80, "replay-d64"), (90, "packed-everything")}
SMOKE |= {(80, "layer"), (89, "layer-qwen2.5"), (90, "layer-qwen3"), (90, "layer-rows")}
# Every case on the H100; on the A100, every kernel and every 16-bit tile; on the L4, the most shared memory.
BUILDS = [
    *((90, name) for name in CASES),
    *((80, name) for name in ("decode-qwen", "decode-d64", "replay", "replay-d64", "prefill", "prefill-d64")),
    (80, "prefill-paged"),
    *((80, name) for name in ("stats-odd", "linear-32", "linear-1024", "topk", "rerank-mean")),
    *((arch, name) for arch in (80, 89) for name in ("prefill-d256", "prefill-float32-d256")),
    *((80, f"packed-{name}") for name in ("one-row", "replay", "eight", "paged", "options", "everything", "e4m3")),
    (89, "prefill"),
    *((arch, name) for arch in (80, 89) for name in CASES if name.startswith("layer") or name.endswith("-loop")),
]
PRODUCTS = ("attention", "attention_mass", "packed_attention", "packed_mass", "linear_token_stats")


def builds(keep=lambda arch, name: True):
    marks = {build: [pytest.mark.smoke] for build in SMOKE}
    chosen = [pytest.param(*b, marks=marks.get(b, []), id=f"sm{b[0]}-{b[1]}") for b in BUILDS if keep(*b)]
    return pytest.mark.parametrize(("arch", "name"), chosen)


@pytest.fixture(scope="module")
def compiled():
    """This process may be interpreting, so each chip gets a fresh one."""
    workers = {arch: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for arch in (80, 89, 90)}
    yield functools.cache(lambda arch, name: workers[arch].submit(compile_case, arch, name).result())
    for worker in workers.values():
        worker.shutdown()


@builds()
def test_machine_code(compiled, arch, name):
    from tests.support.stub_driver import CHIPS

    kernels = compiled(arch, name)
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= CHIPS[arch][1], kernel
        assert not kernel["global_atomics"], kernel
        if "float32" not in name and "d256" not in name:
            assert kernel["stack"] == 0, kernel
        if kernel["kernel"] in (*PRODUCTS, "token_stats"):
            assert 128 in kernel["loop_load_bits"], kernel
            assert 16 not in kernel["loop_load_bits"] or name == "linear-1024", kernel  # That one has a bias.
        if name.startswith("layer"):
            assert kernel["load_bits"] == 128, kernel
        if kernel["kernel"] in ("linear_row", "project_row"):  # A short loop may be unrolled.
            assert kernel["loop_load_bits"] <= {128} and kernel["loop_exchanges"] == 0, kernel
        if kernel["kernel"] in PRODUCTS:
            assert kernel["matrix"] == _matrix_instruction(arch, name, kernel["kernel"]), kernel
            # The L4's 99 KiB of shared memory hold only one stage of keys of size 256.
            assert kernel["async_loads"] or (arch == 89 and "d256" in name), kernel


def _matrix_instruction(arch, name, kernel):
    if "float32" in name:
        return None  # Any would be TF32.
    few_rows = name.startswith("decode") or name in ("beams-own", "linear-one-row")
    few_rows |= (name, kernel) == ("packed-one-row", "packed_attention")
    return "HGMMA" if arch == 90 and not few_rows else "HMMA"


@builds(lambda arch, name: arch == 90 and not name.startswith(("topk", "rerank", "layer-qwen3", "layer-rows")))
def test_an_h100_is_filled_at_batch_one(compiled, arch, name):
    for kernel in compiled(arch, name):
        if kernel["kernel"] not in ("merge", "join_parts"):
            assert kernel["blocks"] >= 132, kernel


@builds(lambda arch, name: name.startswith("stats"))
def test_threads_stream_the_vocabulary_without_meeting(compiled, arch, name):
    stats = compiled(arch, name)[0]
    assert stats["loop_exchanges"] == 0
    assert 0 < stats["loop_instructions"] < 12 * 32  # for up to 32 logits a thread


def test_odd_shapes_and_absent_options_compile(compiled):
    assert {kernel["kernel"] for kernel in compiled(90, "corners")} == {
        "attention", "merge", "attention_mass", "token_stats", "linear_token_stats", "join_parts", "topk_mask",
        "beam_rerank", "packed_attention", "packed_mass",
    }  # fmt: skip


def test_nothing_recompiles_as_the_sequence_grows(compiled):
    assert [kernel["kernel"] for kernel in compiled(90, "growing")] == [
        "attention",
        "merge",
        "packed_attention",
        "merge",
        "packed_mass",
        "topk_mask",
        "beam_rerank",
    ]
