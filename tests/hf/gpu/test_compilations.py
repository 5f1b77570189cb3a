"""What Triton's real JIT does with our calls. This process interprets, so each case runs in another."""

import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import uqkernels as uq
from tests.serving.servers import in_process, photo, question
from tests.support import tiny
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import load
from uqkernels.hf.precompile import compile_kernels

pytestmark = pytest.mark.slow


def in_a_new_process():
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        patch.setenv("TRITON_INTERPRET", "0")
        worker.submit(int).result()
        patch.undo()
        yield lambda function, *args: worker.submit(function, *args).result()


elsewhere = pytest.fixture(in_a_new_process, scope="module", name="elsewhere")


def variants_around(work, *args):
    """Those that `work` compiles before it yields, and after. Each case starts with no kernel in the JIT's cache."""
    import triton

    from tests.support.variants import compilations, launches_that_do_nothing

    for kernel in [x for x in gc.get_objects() if type(x) is triton.JITFunction]:
        kernel.device_caches.clear()
    with launches_that_do_nothing(), compilations() as compiled:
        (before,) = (len(compiled) for _ in work(*args))
    return compiled[:before], compiled[before:]


def serving():
    with tempfile.TemporaryDirectory() as folder:
        loaded = load(tiny.save_llava(folder), device="cpu", dtype="bfloat16")
    with in_process(loaded) as server:
        yield
        for count in (1, 2, 3, 5, 8):
            reply = server.chat(question(photo(), text="a" * count**2 * 3), n=count, temperature=1.0, max_tokens=2)
            assert all(choice.message.uncertainty["vauq"] is not None for choice in reply.choices)


def test_the_server_compiles_nothing_once_it_is_ready(elsewhere):
    before, after = elsewhere(variants_around, serving)
    assert after == []
    assert {"_attention", "_merge", "_packed_attention", "_packed_mass", "_project_row", "_linear_row", "_gate"} <= set(
        before
    )


def scoring(family):
    model = tiny.build(family, dtype=torch.bfloat16)
    compile_kernels(examine(model), tiny.batch(family), 8)
    yield
    for counts in ((1,), (0, 0), (2, 0, 1), (1, 3, 1, 2, 1, 1, 1, 1)):
        uq.generate(model, tiny.batch(family, counts), max_new_tokens=2, processor=tiny.tokenizer(), claims=True)
    for length in (1, 30, 300):
        uq.score(model, tiny.batch(family), [[5] * length])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "vipllava", "qwen3_5"])
def test_windows_caps_and_recurrent_layers_are_compiled_ahead_too(elsewhere, family):
    before, after = elsewhere(variants_around, scoring, family)
    assert before and after == []
