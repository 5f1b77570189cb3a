"""Each family scores as under transformers, with each feature of vLLM's that changes how a request is scheduled."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform

from tests.vllm import checkpoints, engines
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
        check_crowded(llm, checkpoint(family))
        for _ in range(2):
            check_all(llm, checkpoint(family), questions=engines.QUESTIONS[:1])
        (output,) = llm.chat(engines.messages(engines.QUESTIONS[0]), sampling(1))
        assert output.num_cached_tokens >= 64


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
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


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_tensor_parallelism(checkpoint, family):
    with engine(checkpoint(family), tensor_parallel_size=2) as llm:
        check_all(llm, checkpoint(family))
