"""Steps, side passes and vision towers in pretend CUDA graphs, which replay their operators and run no Python."""

import dataclasses
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

import uqkernels as uq
from tests.hf.gpu.conftest import on_gpu
from tests.serving.servers import in_process, photo, question
from tests.support import pretend_graphs, tiny
from tests.support.checks import CACHED, CONFIG, assert_defined, assert_same, stop_after
from tests.support.pretend import PretendGPUs
from uqkernels.engine import buckets, planning
from uqkernels.engine.cache import KeyCache
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.loop import Generation
from uqkernels.engine.segments import PassOptions
from uqkernels.hf.loop import memory
from uqkernels.hf.loop.generating import generate_trace
from uqkernels.hf.loop.runner import Runner
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import load

pytestmark = [pytest.mark.filterwarnings("error:.*(without a CUDA graph|its own layers)")]
FOUR = {"max_new_tokens": 4, "min_new_tokens": 4}
fused_or_plain = pytest.mark.parametrize("fuse", [uq.fuse, lambda model: model], ids=["fused", "plain"])


def generate(model, config=CACHED, family="llava", counts=(1,), seeds=None, **options):
    return uq.generate(model, on_gpu(tiny.batch(family, counts, seeds)), config, **FOUR | options)


@pytest.mark.smoke
@fused_or_plain
@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "internvl", "smolvlm"])
def test_later_requests_replay_the_graphs_of_their_buckets(family, fuse):
    requests, model = [((1,), (0,)), ((2, 1, 1), (1, 2, 15))], tiny.build(family)
    with PretendGPUs() as gpus:
        fuse(model.cuda())
        for request in requests:
            generate(model, CONFIG, family, *request)
        captured = len(gpus.graphs)
        answers = [generate(model, CONFIG, family, counts, [seed + 15 for seed in seeds]) for counts, seeds in requests]
    assert len(gpus.graphs) - captured <= 1, "only another bucket of rows"
    assert sum(graph.replays for graph in gpus.graphs) >= 4 * 5
    for own, (counts, seeds) in zip(answers, requests, strict=True):
        assert_defined(own, family, counts, [seed + 15 for seed in seeds])


@fused_or_plain
def test_a_request_is_one_replay_for_the_tower_each_step_and_the_score(gpus, fuse):
    model = fuse(tiny.build().cuda())
    generate(model)
    before = sum(graph.replays for graph in gpus.graphs)
    with mock.patch.object(Runner, "_decode", side_effect=AssertionError):
        (answer,) = generate(model, seeds=(15,))
    assert (len(gpus.graphs), sum(graph.replays for graph in gpus.graphs) - before) == (3, 1 + 3 + 1)
    assert any("topk_mask" in str(call[0]) for call in gpus.graphs[-1].calls), "the core is picked in the graph"
    assert_same(answer, *uq.generate(tiny.build(), tiny.batch(seeds=(15,)), CACHED, **FOUR))


@pytest.mark.parametrize("config", [CONFIG, CACHED], ids=["exact", "cached"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_the_host_waits_for_a_token_only_once_the_next_step_is_under_way(gpus, monkeypatch, config, options):
    model, inputs = uq.fuse(tiny.build().cuda()), tiny.batch(counts=(1, 1))
    lengths = torch.tensor([2, 5]).cuda() + inputs["input_ids"].shape[1]
    options = {
        **options,
        "max_new_tokens": 9,
        "min_new_tokens": 9,
        "stopping_criteria": [lambda x, _: x.shape[1] >= lengths],
    }
    replay, wait, choose = pretend_graphs.Graph.replay, gpus.waits, Generation._choose
    monkeypatch.setattr(pretend_graphs.Graph, "replay", lambda self: wait.append("replay") or replay(self))
    monkeypatch.setattr(Generation, "_choose", lambda self: wait.append("choose") or choose(self))
    generate(model, config, counts=(1, 1), **options)
    wait.clear()
    answers = generate(model, config, counts=(1, 1), **options)
    events = [getattr(own, "call", own) for own in itertools.dropwhile(lambda own: own != "choose", wait)]
    scoring = ["copy to the host"] * (config is CONFIG) + ["replay", "copy to the host"]
    assert events == ["choose", "replay", "synchronize"] * 5 + scoring
    assert [len(answer.token_ids) for answer in answers] == [2, 5]
    for seed, answer in enumerate(answers):
        assert_same(answer, *uq.score(tiny.build(), tiny.batch(seeds=(seed,)), [answer.token_ids], config))


def _hook(model):
    model.get_decoder().layers[1].mlp.register_forward_hook(lambda _, args, out: out * 2)


def _hook_on_the_tower(model):
    next(x for x in model.model.vision_tower.modules() if hasattr(x, "fc1")).register_forward_hook(
        lambda _, a, y: y * 2
    )


def _moved_weight(model):
    weight = model.get_decoder().layers[2].mlp.up_proj.weight
    weight.data = weight.data * 2


def _moved_head(model):
    model.lm_head.weight.data = model.lm_head.weight.data * 2


def _moved_tower(model):
    weight = next(x for x in model.model.vision_tower.modules() if hasattr(x, "fc1")).fc1.weight
    weight.data = weight.data * 2


def _written_weight(model):
    model.get_decoder().layers[0].self_attn.k_proj.weight.data[3:9, 5:40] += 1


def _adapter(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    for name, weight in peft.inject_adapter_in_model(config, model).named_parameters():
        if "lora" in name:
            weight.data.fill_(0.05)


@fused_or_plain
@pytest.mark.parametrize(
    "change", [_hook, _hook_on_the_tower, _moved_weight, _moved_head, _moved_tower, _written_weight, _adapter]
)
def test_a_replay_skips_no_change_to_the_model(change, fuse):
    model, stock = tiny.build(), tiny.build(attention="eager")
    with PretendGPUs():
        (before,) = generate(fuse(model.cuda()), CONFIG)
        change(model)
        (after,) = generate(model.eval(), CONFIG)
    change(stock)
    assert after.token_entropy != pytest.approx(before.token_entropy, abs=1e-3)
    assert_defined([after], "llava", stock=stock.eval())


def test_every_kind_of_reading_equals_that_on_a_cpu(gpus):
    """Segments like those of claims: questions with candidates, and rows whose mass and states are wanted."""

    def readings(model, inputs):
        trace, found = generate_trace(model, examine(model), CaptureSpec((1, 2)), **inputs, **FOUR), []
        for asked in ([4, 5, 6], [7, 8]):
            asking = [planning.branch(own, own.image_end, asked, [9, 10]) for own in trace.layouts]
            own_row = planning.resume(trace.layouts[1], trace.token_ids[1], range(1, 3))
            segments = [
                *(dataclasses.replace(own, candidates=[5, 6]) for own in asking),
                dataclasses.replace(own_row, mass_rows=[range(2), range(1), range(1, 2)], state_rows=[1]),
            ]
            found += trace.engine.run(segments, PassOptions((0, 3), True, (2, -1)))
        return [[x.cpu() for x in reading] for reading in found]

    inputs = tiny.batch("qwen2_5_vl", (1, 2))
    found = readings(uq.fuse(tiny.build("qwen2_5_vl").cuda()), on_gpu(inputs))
    assert gpus.graphs[-1].replays == 2
    torch.testing.assert_close(found, readings(tiny.build("qwen2_5_vl"), inputs), atol=1e-4, rtol=1e-4)


def _waits(decode):
    return lambda self, stack, tokens, *rest: decode(self, stack, tokens, *rest) if tokens["inputs_embeds"].any() else 0


def _freezes_a_number(decode):
    """As if a position were read on the host. A capture, which is on zeros, keeps the one that it saw."""

    def frozen(self, stack, tokens, positions, *rest):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            moves = bool(positions.any())
        return decode(self, stack, tokens, positions * moves, *rest)

    return frozen


@pytest.mark.parametrize(
    ("fault", "cause"), [(_waits, "cannot capture"), (_freezes_a_number, "away from a plain call")]
)
def test_a_faulty_graph_warns_once_and_the_plain_path_runs(gpus, monkeypatch, fault, cause):
    monkeypatch.setattr(Runner, "_decode", fault(Runner._decode))
    model = tiny.build().cuda()
    with pytest.warns(UserWarning, match=f"without a CUDA graph.*{cause}") as caught:
        answers = [*generate(model, CONFIG), *generate(model, CONFIG)]
    assert [str(own.message).split(" runs")[0] for own in caught] == ["the decode step", "the side pass"]
    assert_defined(answers, "llava", (1, 1), (0, 0))


def test_an_answer_that_outgrows_the_cache_is_captured_again(gpus, monkeypatch):
    monkeypatch.setattr("uqkernels.hf.loop.memory._FEWEST_SLOTS", 1)
    monkeypatch.setattr("uqkernels.hf.loop.handover.ROOM", 2)
    inputs = tiny.batch()
    stop = stop_after([30], inputs["input_ids"].shape[1])
    answers = generate(tiny.build().cuda(), CONFIG, max_new_tokens=40, min_new_tokens=40, stopping_criteria=stop)
    assert len(gpus.graphs) > 3, "the tower, the side pass, and the step more than once"
    assert_defined(answers, "llava")


@pytest.mark.parametrize("cause", ["it grew too large", "unfuse"])
def test_the_kept_cache_is_let_go(gpus, monkeypatch, cause):
    monkeypatch.setattr(memory, "_FEWEST_SLOTS", 1)
    monkeypatch.setattr("uqkernels.hf.loop.handover.ROOM", 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 8 * 50 * 1024))  # 50 tokens may be kept
    model, caches, make = tiny.build().cuda(), weakref.WeakSet(), KeyCache.__init__
    monkeypatch.setattr(KeyCache, "__init__", lambda own, *args, **named: caches.add(own) or make(own, *args, **named))
    generate(model)
    gc.collect()
    assert caches
    uq.unfuse(model) if cause == "unfuse" else generate(model, max_new_tokens=30, min_new_tokens=30)
    gc.collect()
    assert not caches


@pytest.mark.slow
@pytest.mark.parametrize(("config", "fused"), [(CONFIG, True), (CACHED, False)], ids=["exact, fused", "cached, plain"])
def test_the_server_captures_nothing_once_it_is_ready(gpus, tmp_path, monkeypatch, config, fused):
    # The warm-up's prompt is longer than the shortest bucket, as with a model that cuts its picture into many tiles.
    monkeypatch.setattr(buckets, "_FEWEST_COLUMNS", 40)
    monkeypatch.setattr(buckets, "_ROWS", (32, 128))
    monkeypatch.setattr("uqkernels.serving.scoring.compile_kernels", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    loaded = load(tiny.save_llava(tmp_path), device="cpu", fuse=False)
    (uq.fuse if fused else uq.unfuse)(loaded.model.cuda())
    with in_process(
        loaded, config=config, limits={"max_prompt_tokens": 100, "max_tokens": 20, "max_batch": 4}
    ) as server:
        captured, asked = len(gpus.graphs), {"temperature": 1.0, "seed": 1, "logprobs": True, "top_logprobs": 2}
        with mock.patch.object(Runner, "_decode", side_effect=AssertionError):  # so nothing runs without a graph
            for count in (1, 3, 1):
                reply = server.chat(question(photo(), text="a" * count), n=count, max_tokens=3, **asked)
                assert all(choice.message.uncertainty["vauq"] is not None for choice in reply.choices)
        assert reply.usage.prompt_tokens_details.cached_tokens > 16
        assert (len(gpus.graphs), server.metric("uqkernels_loop_failures_total")) == (captured, 0)
