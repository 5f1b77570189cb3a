"""Side passes on an engine that Inductor has compiled, as vLLM's is by default, and what they cost the engine."""

import contextlib
import sys
import threading
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

import uqkernels.vllm as uqv
from tests.vllm import engines
from tests.vllm.engines import QUESTIONS, messages, sampling
from uqkernels.vllm.device.compiled import CompiledCalls
from uqkernels.vllm.scheduler import ScoreStep


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def llm(folder):
    with engines.engine(folder, enforce_eager=False, skip_mm_profiling=True, num_gpu_blocks_override=512) as running:
        assert running.llm_engine.vllm_config.compilation_config.backend == "inductor"
        yield running


def test_the_scores_are_those_of_transformers(llm, folder):
    for _ in range(2):
        engines.check_all(llm, folder)


def operators_by_step(llm):
    """The most that a decode step dispatches, and the most that a side pass does."""
    worker, counts = engines.worker(llm), {1: [], "pass": []}

    def execute_model(step, original=worker.execute_model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = original(step)
        kind = "pass" if isinstance(step, ScoreStep) else step.total_num_scheduled_tokens
        counts.setdefault(kind, []).append(sum("::" in event.name for event in profile.events()))
        return output

    with mock.patch.object(worker, "execute_model", execute_model):
        uqv.chat(llm, messages(QUESTIONS[0]), sampling(3, ignore_eos=True), claims=True)
    assert len(counts["pass"]) == 2
    return max(counts[1]), max(counts["pass"])


def test_a_pass_dispatches_at_most_twice_the_operators_of_a_decode_step(llm):
    step, side_pass = operators_by_step(llm)
    assert side_pass <= 2 * step
    with mock.patch.object(CompiledCalls, "pick", return_value=None):
        assert operators_by_step(llm)[1] > 2 * step


class Graphs:
    """Stands in for a decoder's piecewise CUDA graphs: a replay reads the tensors of the capture, and no others."""

    def __init__(self, run):
        self._run, self._captured, self.replayed = run, {}, []

    def __call__(self, *args, **kwargs):
        context = get_forward_context()
        if context.cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
            return self._run(*args, **kwargs)
        self.replayed.append((context.attn_metadata is None, context.batch_descriptor.num_tokens))
        held = self._captured.setdefault(context.batch_descriptor, (args, kwargs))
        addresses = [[x.data_ptr() for x in tree_leaves(own) if torch.is_tensor(x)] for own in (held, (args, kwargs))]
        assert addresses[0] == addresses[1] != []
        return self._run(*held[0], **held[1])


@contextlib.contextmanager
def captured(llm, sizes, splitting_ops):
    """vLLM's own model runner captures the graphs, and replays them in its steps."""
    worker, config = engines.worker(llm), llm.llm_engine.vllm_config
    runner, model = worker.model_runner, worker.get_model()
    decoder, graphs = model.language_model.model, Graphs(model.language_model.model.aot_compiled_fn)
    settings = {"cudagraph_capture_sizes": sizes, "max_cudagraph_capture_size": sizes[-1]}
    with (
        mock.patch.multiple(config.compilation_config, **settings, splitting_ops=splitting_ops),
        mock.patch.object(runner, "cudagraph_dispatcher", CudagraphDispatcher(config)),
        mock.patch.object(decoder, "aot_compiled_fn", graphs),
        mock.patch.object(worker.passes, "_calls", CompiledCalls(config)),
    ):
        runner.cudagraph_dispatcher.initialize_cudagraph_keys(CUDAGraphMode.PIECEWISE)
        with worker.passes._calls.watching(model, graphs=True):
            for size in sizes:
                runner._dummy_run(size, cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE, is_graph_capturing=True)
        graphs.replayed.clear()
        yield graphs


@pytest.mark.parametrize("writes_outside", [True, False])
def test_passes_replay_the_piecewise_graphs_unless_those_write_to_the_cache(llm, folder, writes_outside):
    between = ["vllm::unified_attention_with_output", *["vllm::unified_kv_cache_update"] * writes_outside]
    with captured(llm, [8, 32, 96], between) as graphs:
        engines.check_all(llm, folder, sampling(10, ignore_eos=True), QUESTIONS[:1])  # 11 rows, and then 73
        assert [size for ours, size in graphs.replayed if ours] == [32, 96] * writes_outside
        # Passes, some too long for any graph, now come between the steps of other requests.
        engines.check_all(llm, folder, [sampling(count, ignore_eos=True) for count in (2, 3, 4, 40, 50)])


def test_requests_that_end_one_by_one_share_score_steps(llm):
    passes, params = engines.worker(llm).passes, [sampling(count, ignore_eos=True) for count in range(1, 65)]
    with mock.patch.object(passes, "launch", wraps=passes.launch) as spy:
        answers = uqv.chat(llm, [messages([engines.photo(0), "Why?"])] * 64, params)
    assert [len(answer.token_masked_entropy) for answer in answers] == list(range(1, 65))
    assert spy.call_count <= 16


def test_the_engines_thread_reads_no_text_and_waits_for_no_values(llm):
    core, seen = llm.llm_engine.engine_core, set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith(("uqkernels", "tokenizers")):
            seen.add((frame.f_globals["__name__"], frame.f_code.co_name))

    def get_output(original=core.get_output):
        sys.setprofile(note)
        try:
            return original()
        finally:
            sys.setprofile(None)

    with mock.patch.object(core, "get_output", get_output):
        (answer,) = engines.score(llm, QUESTIONS[0], "There are two cats and a dog.", claims=True)
    assert len(answer.claims) == 3 and ("uqkernels.vllm.device.runner", "launch") in seen
    assert [own for own in seen if own[0].startswith(("uqkernels.scoring", "uqkernels.text", "tokenizers"))] == []
    assert [own for own in seen if own[1] in ("wait", "to_host")] == []


def test_other_requests_generate_while_an_answer_is_being_scored(llm):
    engine, scorer, go_on = llm.llm_engine, engines.scheduler(llm)._thread.scorer, threading.Event()

    def slowly(jobs, original=scorer.score):
        assert go_on.wait(60)
        return original(jobs)

    with mock.patch.object(scorer, "score", slowly):
        results = engines.add_request(llm, "scored", QUESTIONS[0], sampling(1))
        engine.add_request("other", engines.prompt(llm, QUESTIONS[3]), sampling(30, ignore_eos=True))
        assert engines.next_to_end(llm) == ["other"]
        go_on.set()
        assert engines.next_to_end(llm) == ["scored"] and "answer" in results[0]
