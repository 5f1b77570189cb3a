"""The side pass of a prepared model, in pretend CUDA graphs, which replay their operators and run no Python."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers as hf
from torch._dynamo.testing import CompileCounterWithBackend

import uqkernels as uq
from bench.gpu import pretend_graphs
from bench.gpu.pretend import PretendGPUs
from tests import tiny
from tests.gpu.conftest import on_gpu
from tests.vauq.checks import CACHED, CONFIG, assert_defined, assert_same
from uqkernels.hf.engine import graphs
from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.models.anatomy import CACHE, examine
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.ops import _dispatch
from uqkernels.passes import planning
from uqkernels.passes.packing import padded
from uqkernels.passes.segments import PassOptions, Segment


@pytest.fixture
def uncompiled(monkeypatch):
    """`torch.compile` does not work on a pretend device."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


class Prepared:
    def __init__(self, family="llava", device="cuda"):
        self.family, self.device, self.model = family, device, tiny.build(family).to(device)
        self.cache = hf.StaticCache(self.model.config, max_cache_len=64)
        uq.prepare(self.model)

    def options(self, tokens=4, **more):
        self.cache.reset()
        return {"max_new_tokens": tokens, "min_new_tokens": tokens, CACHE: self.cache, **more}

    def generate(self, config, counts=(1,), seeds=None, **options):
        inputs = {name: x.to(self.device) for name, x in tiny.batch(self.family, counts, seeds).items()}
        return uq.generate(self.model, inputs, config, **self.options(**options))


@pytest.mark.smoke
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_later_requests_replay_the_graphs_of_their_buckets(uncompiled, family):
    requests = [((1, 1), (0, 15)), ((2, 1), (1, 2)), ((1, 1), (3, 4)), ((1, 2), (5, 6))]
    with PretendGPUs() as gpus:
        prepared = Prepared(family)
        answers = [prepared.generate(CONFIG, *request) for request in requests * 2]
    for own, request in zip(answers, requests * 2, strict=True):
        assert_defined(own, family, *request)
    replays = [graph.replays for graph in gpus.graphs]
    assert replays[0] == 8, "one graph serves every closing step"
    assert sum(replays) == 16 and len(replays) <= 4 and min(replays) >= 2


def test_a_replayed_pass_runs_no_layer_in_python_and_waits_no_more(uncompiled, gpus):
    prepared = Prepared()
    (first,) = prepared.generate(CACHED)
    with uq.observe(prepared.model, CACHED) as run:
        output = prepared.model.generate(**on_gpu(tiny.batch()), **prepared.options())
    gpus.waits.clear()
    with mock.patch.object(type(prepared.model.get_decoder()), "forward", side_effect=AssertionError):
        (again,) = run.answers(output)
    assert len(gpus.waits) == 2
    assert_same(again, first)
    assert_same(again, *prepared.generate(CACHED, disable_compile=True))
    assert [graph.replays for graph in gpus.graphs] == [2]


def test_a_graph_is_not_replayed_on_other_memory(uncompiled, gpus):
    prepared = Prepared()
    prepared.generate(CACHED)
    prepared.cache = hf.StaticCache(prepared.model.config, max_cache_len=64)
    moved_cache = prepared.generate(CACHED, seeds=(1,))
    assert_same(*moved_cache, *prepared.generate(CACHED, seeds=(1,), disable_compile=True))
    weight = prepared.model.get_decoder().layers[2].mlp.up_proj.weight
    weight.data = weight.data * 2
    assert_same(*prepared.generate(CACHED), *prepared.generate(CACHED, disable_compile=True))
    assert len(gpus.graphs) == 3


def test_every_kind_of_reading_equals_the_eager_one(uncompiled, gpus):
    """Segments like those of claims: questions with candidates, and rows whose mass and states are wanted."""
    prepared = Prepared("qwen2_5_vl")
    recorder = Recorder(prepared.model, examine(prepared.model), CaptureSpec((1, 2)))
    with recorder.attached():
        output = prepared.model.generate(**on_gpu(tiny.batch("qwen2_5_vl", (1, 2))), **prepared.options())
    trace = tracing.trace_generation(recorder, output)

    def segments(question):
        asking = [planning.branch(own, own.image_end, question, [9, 10]) for own in trace.layouts]
        own_row = planning.resume(trace.layouts[1], trace.token_ids[1], range(1, 3))
        return [
            *(dataclasses.replace(own, candidates=[5, 6]) for own in asking),
            dataclasses.replace(own_row, mass_rows=[range(2), range(1), range(1, 2)], state_rows=[1]),
        ]

    options, eager = PassOptions((0, 3), True, (2, -1)), TransformersEngine(trace.anatomy, trace.engine.prompt)
    kept = [trace.engine.run(segments(question), options) for question in ([4, 5, 6], [7, 8])]
    assert [graph.replays for graph in gpus.graphs] == [2]
    for readings, question in zip(kept, ([4, 5, 6], [7, 8]), strict=True):
        for found, expected in zip(readings, eager.run(segments(question), options), strict=True):
            torch.testing.assert_close(found._replace(mass=found.mass[..., : expected.mass.shape[-1]]), expected)


def test_a_users_hook_or_a_sliding_cache_keeps_the_pass_eager(uncompiled, gpus):
    prepared, rows = Prepared(), []
    prepared.model.get_decoder().norm.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    prepared.generate(CACHED)
    assert len(rows) == 5 and rows[-1] == 8
    Prepared("llava_next").generate(CACHED)
    assert gpus.graphs == []


def test_a_pass_that_cannot_be_captured_warns_once_and_runs_eagerly(uncompiled, gpus, monkeypatch):
    decode = graphs._decode
    monkeypatch.setattr(graphs, "_decode", lambda *args: {k: x * bool(x.any()) for k, x in decode(*args).items()})
    prepared = Prepared()
    with pytest.warns(UserWarning, match="runs eagerly.*cannot capture") as caught:
        answers = [*prepared.generate(CACHED), *prepared.generate(CACHED)]
    assert len(caught) == 1
    assert_same(answers[1], *prepared.generate(CACHED, disable_compile=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:a side pass")
@pytest.mark.parametrize("family", [pytest.param("llava", marks=pytest.mark.smoke), "qwen3_vl"])
def test_one_compilation_serves_every_bucket(monkeypatch, family):
    """The real `torch.compile`, on CPU tensors that count as a GPU's and still run the C++ kernels."""
    torch.compiler.reset()
    captured, counter, real_compile = [], CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(_dispatch, "is_gpu", lambda device: True)
    monkeypatch.setattr("uqkernels.ops._decoding.applies", lambda q: False)
    monkeypatch.setattr(torch, "compile", lambda f, **more: real_compile(f, **more) if f is graphs._decode else f)
    config = hf.CompileConfig(backend=lambda graph, inputs: counter(graph, inputs))
    config._compile_all_devices = True
    prepared, requests = Prepared(family, "cpu"), [((1,), (0,), 2), ((2,), (1,), 5), ((2,), (2,), 20)]
    with mock.patch.multiple(torch.cuda, **pretend_graphs.replacements(lambda call: None, captured)):
        for counts, seeds, tokens in requests:
            prepared.cache = hf.StaticCache(prepared.model.config, max_cache_len=50 + tokens)
            answers = prepared.generate(CONFIG, counts, seeds, tokens=tokens, compile_config=config)
            assert_defined(answers, family, counts, seeds)
    assert (counter.frame_count, len(captured)) == (2, 6), "the closing step and the replay"


def test_buckets_are_few_and_waste_little():
    sizes = {rows: padded([Segment(sequence=0, prefix=0, start=0, tokens=[1] * rows)]) for rows in range(1, 2049)}
    buckets = {rows: sum(map(len, segments)) for rows, segments in sizes.items()}
    assert all(rows <= bucket <= max(rows + 31, 1.25 * rows) for rows, bucket in buckets.items())
    assert len(set(buckets.values())) == 21
