"""What happens between a command's options and a running engine."""

import os
from unittest import mock

import pytest
import vllm
from vllm.platforms import current_platform

from tests.vllm import engines, servers
from uqkernels.errors import UnsupportedError
from uqkernels.vllm import launch, refusals
from uqkernels.vllm.settings import EngineSettings

# In 1 GiB, this context fits only if the sliding layers, which are half of all, drop their old keys.
CONTEXT = 600_000
LONG = ["--enforce-eager", "--max-num-seqs", "2", "--block-size", "32", "--limit-mm-per-prompt", '{"image": 2}']
LONG += ["--hf-overrides", f'{{"text_config": {{"max_position_embeddings": {CONTEXT}}}}}']


def start(model, *options):
    return engines.running(lambda: launch.start_llm({"model": model}, EngineSettings.of(engines.CONFIG, None), options))


def test_a_model_with_sliding_windows_starts_with_the_longest_context_that_fits(checkpoint):
    with pytest.raises(ValueError, match="KV cache"), start(checkpoint("gemma3"), *LONG, f"--max-model-len={CONTEXT}"):
        pass
    with start(checkpoint("gemma3"), *LONG) as llm:
        assert 500_000 < llm.llm_engine.vllm_config.model_config.max_model_len < CONTEXT
        engines.check_all(llm, checkpoint("gemma3"), questions=engines.QUESTIONS[:1])


def test_engines_are_spawned_and_not_forked(checkpoint, monkeypatch):
    """A fork fails once any import has touched CUDA. On a CPU vLLM would set this itself, but only later."""
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    with mock.patch.object(vllm.LLM, "from_engine_args", lambda _: vllm.envs.VLLM_WORKER_MULTIPROC_METHOD):
        assert launch.start_llm({"model": checkpoint("gemma3")}, EngineSettings(), servers.SMALL) == "spawn"
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"


def test_the_adapters_of_requests_that_have_ended_stay_in_memory(checkpoint):
    with mock.patch.object(vllm.LLM, "from_engine_args", lambda args: args.max_cpu_loras):
        assert launch.start_llm({"model": checkpoint("gemma3")}, EngineSettings(), ["--enable-lora"]) == 2


def test_qwen3_5_is_refused_by_name(checkpoint):
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForConditionalGeneration as Qwen

    config = vllm.EngineArgs(checkpoint("gemma3"), **engines.SMALL).create_engine_config()
    hybrid = mock.patch.object(type(config.model_config), "is_hybrid", Qwen.is_hybrid)
    with hybrid, pytest.raises(UnsupportedError, match=r"linear-attention layers, as Qwen3\.5 has"):
        refusals.check_config(config, current_platform)
