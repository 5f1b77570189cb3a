import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from uqkernels.hf.backend import TAP
from uqkernels.hf.models.anatomy import CACHE


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiling(backend):
    """What has `generate` compile its decode step, as it does by itself on a GPU."""
    config = hf.CompileConfig(fullgraph=True, backend=backend, mode=None, dynamic=False)
    config._compile_all_devices = True
    return config


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llava", "inductor"), pytest.param("llava", "aot_eager", marks=pytest.mark.smoke), ("qwen2_5_vl", "aot_eager")],
)
def test_one_graph_serves_every_token_and_request(family, backend):
    model, counter, buffers = tiny.build(family), CompileCounterWithBackend(backend), set()
    uq.prepare(model)
    cache, options = hf.StaticCache(model.config, max_cache_len=64), {"max_new_tokens": 5, "min_new_tokens": 5}
    model.generation_config.compile_config = compiling(lambda graph, inputs: counter(graph, inputs))
    compile_call = model.get_compiled_call

    def noting_buffers(config):
        step = compile_call(config)
        return lambda **inputs: buffers.add(inputs[TAP].mass.data_ptr()) or step(**inputs)

    model.get_compiled_call = noting_buffers
    for counts, seeds in (((1, 1), (0, 15)), ((2, 1), (1, 2)), ((1, 2), (3, 4))):  # the first has no padding
        cache.reset()
        answers = uq.generate(model, tiny.batch(family, counts, seeds), CONFIG, **options, **{CACHE: cache})
        assert_defined(answers, family, counts, seeds)
    assert (counter.frame_count, len(buffers)) == (1, 1)


@pytest.mark.skipif(
    not hasattr(hf.GenerationMixin, "_supports_mm_encoder_outputs"),
    reason="older transformers run the vision tower inside the prefill, which then cannot be compiled whole",
)
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_compiled_forward(family):
    """The prefill is compiled too, and Gemma's cache slides."""
    model = tiny.build(family)
    uq.prepare(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    answers = uq.generate(model, tiny.batch(family), CONFIG, max_new_tokens=4, cache_implementation="static")
    assert_defined(answers, family)


def test_compiled_without_prepare():
    model = tiny.build()
    with pytest.raises(uq.InputError, match=r"uq\.prepare"):
        uq.generate(model, tiny.batch(), CONFIG, cache_implementation="static", compile_config=compiling("eager"))
    with pytest.raises(uq.InputError, match=r"uq\.prepare"):
        uq.generate(torch.compile(model), tiny.batch(), CONFIG)
    model.forward = torch.compile(model.forward)
    with pytest.raises(uq.InputError, match=r"uq\.prepare"):
        uq.generate(model, tiny.batch(), CONFIG)
    with pytest.raises(uq.InputError, match=r"before torch\.compile"):
        uq.prepare(model)


def test_observing_adds_no_wait_for_the_device():
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
            return func(*args, **(kwargs or {}))

    def waits_for_six_more_tokens(model, generate):
        counts = []
        for tokens in (2, 8):
            with Waits() as waits:
                generate(model, max_new_tokens=tokens, min_new_tokens=tokens, cache_implementation="static")
            counts.append(waits.count)
        return counts[1] - counts[0]

    def plain(model, **options):
        model.generate(**tiny.batch(counts=(1, 2)), **options)

    def observed(model, **options):
        with uq.observe(model, CONFIG):
            plain(model, **options)

    stock = waits_for_six_more_tokens(tiny.build(attention="sdpa"), plain)
    assert 0 < waits_for_six_more_tokens(tiny.build(), observed) <= stock
