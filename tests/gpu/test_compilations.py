"""What Triton's real JIT and launcher do with our calls. This process interprets, so each case runs in another."""

import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import uqkernels as uq
from tests import tiny
from tests.ops.attention_cases import random_mask
from tests.ops.harness import randn
from tests.serving.servers import in_process, photo, question
from uqkernels import ops
from uqkernels.hf.backend import Call
from uqkernels.hf.mask import Mask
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
alone = pytest.fixture(in_a_new_process, name="alone")


def variants_around(work, *args):
    """Those that `work` compiles before it yields, and after. Each case starts with no kernel in the JIT's cache."""
    import triton

    from bench.gpu.variants import compilations, launches_that_do_nothing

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
    assert {"_attention", "_merge", "_packed_attention", "_packed_mass", "_linear_token_stats"} <= set(before)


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


def repeated_and_fresh_launches():
    from bench.gpu.mock_driver import MockDriver
    from bench.gpu.stand_ins import cpu_as_gpu

    driver, key_mask = MockDriver(), random_mask(1, 70, 0.3)
    mask = Mask((1, 1, 1, 70), torch.bfloat16, torch.device("cpu"), key_mask=key_mask)
    first, (q, k, v) = ([randn(1, 2, n, 16).bfloat16() for n in (1, 70, 70)] for _ in range(2))
    masses = torch.zeros(2, 1, 70)
    with cpu_as_gpu(), torch.no_grad():
        with driver.recording() as fresh:
            outs = [Call(0, *first, mask, 0.3).run(masses[0])]
        with driver.recording() as repeated:
            outs.append(Call(1, q, k, v, mask, 0.3).run(masses[1]))
        with driver.recording() as plain:
            ops.attention(q, k, v, key_mask=key_mask, scale=0.3, mass=masses[1])
    pairs = zip((*first, outs[0], masses[0]), (q, k, v, outs[1], masses[1]), strict=True)
    return fresh, repeated, plain, {old.data_ptr(): new.data_ptr() for old, new in pairs}


@pytest.mark.smoke
def test_a_repeated_launch_gives_the_driver_what_the_jit_would(alone):
    fresh, repeated, plain, moved = alone(repeated_and_fresh_launches)
    assert [launch.kernel for launch in fresh] == ["attention", "merge"]
    assert [launch[:3] for launch in repeated] == [launch[:3] for launch in plain]
    assert moved.keys() <= {x for launch in fresh for x in launch.parameters}
    assert repeated == [own._replace(parameters=[moved.get(x, x) for x in own.parameters]) for own in fresh]
