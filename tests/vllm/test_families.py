"""Each family scores as under transformers, with each feature of vLLM's that changes how a request is scheduled."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform

import uqkernels.vllm as uqv
from tests.vllm import checkpoints, engines, planted
from tests.vllm.engines import check_all, engine, sampling

# Too few blocks for the five requests to end together, and too few tokens in a step for any prompt with an image.
CROWDED = {"num_gpu_blocks_override": 11, "max_num_batched_tokens": 40, "max_num_seqs": 8, "max_model_len": 256}


@contextlib.contextmanager
def async_scheduling():
    """vLLM turns it off on a CPU, where it gains nothing."""
    update = current_platform.check_and_update_config

    def keeping_it(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    with mock.patch.object(type(current_platform), "check_and_update_config", staticmethod(keeping_it)):
        yield


def check_crowded(llm, folder):
    scheduler = engines.scheduler(llm)
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        answers = check_all(llm, folder, sampling(70, ignore_eos=True))
    assert preempt.called
    assert engines.blocks_in_use(llm) == 0
    return answers


@pytest.mark.parametrize("family", [*checkpoints.FAMILIES, "llava_window"])
def test_prefix_hits_chunked_prefill_preemption_and_async_scheduling(checkpoint, family):
    with async_scheduling(), engine(checkpoint(family), **CROWDED) as llm:
        assert type(engines.scheduler(llm)).__name__ == "_AsyncScoring"
        # Qwen3-VL has these. On a GPU, CUDA graphs go on reading them, so a pass longer than a step must leave them.
        buffers = getattr(model := engines.worker(llm).get_model(), "deepstack_input_embeds", None)
        check_crowded(llm, checkpoint(family))
        assert getattr(model, "deepstack_input_embeds", None) is buffers and bool(buffers) == (family == "qwen3_vl")
        for _ in range(2):
            check_all(llm, checkpoint(family), questions=engines.QUESTIONS[:1])
        (output,) = llm.chat(engines.messages(engines.QUESTIONS[0]), sampling(1))
        assert output.num_cached_tokens >= 64


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])  # M-RoPE, and sliding windows
def test_ngram_speculation(checkpoint, family):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    threads = torch.get_num_threads()
    with engine(checkpoint(family), speculative_config=ngram, disable_log_stats=False, **CROWDED) as llm:
        check_crowded(llm, checkpoint(family))
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert torch.get_num_threads() == threads, "later engines would go wrong: see `servers.ENVIRONMENT`"


def test_eagle3_with_async_scheduling_and_stop_strings(checkpoint, tmp_path):
    eagle = {"method": "eagle3", "model": checkpoints.save_eagle3(tmp_path), "num_speculative_tokens": 3}
    with async_scheduling(), engine(checkpoint("llava"), speculative_config=eagle, **CROWDED) as llm:
        assert type(engines.scheduler(llm)).__name__ == "_AsyncScoring"
        check_crowded(llm, checkpoint("llava"))
        stopped = check_all(llm, checkpoint("llava"), sampling(40, stop=list("aeiouAEIOU")))
        assert min(len(own.token_ids) for own in stopped) < 40 and engines.blocks_in_use(llm) == 0


def test_tensor_parallelism_and_a_fault_on_one_rank(checkpoint):
    folder = checkpoint("qwen3_vl")
    with engine(folder, tensor_parallel_size=2, worker_cls="tests.vllm.planted.Worker") as llm:
        check_all(llm, folder)
        questions = [[engines.photo(0), f"Why{mark}?"] for mark in (planted.GLITCH, "", planted.FAULT)]
        check_all(llm, folder, sampling(4, ignore_eos=True), questions[:2])
        chats = list(map(engines.messages, questions[1:]))
        fine, faulty = uqv.chat(llm, chats, sampling(4, ignore_eos=True), return_errors=True)
        assert str(faulty) == "scoring failed on another tensor-parallel rank"
        engines.assert_same(fine, engines.expected(folder, questions[1], fine.token_ids))
