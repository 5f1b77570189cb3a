"""Engines that round more than float32 does, and engines that are refused."""

import json
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
import vllm

import uqkernels as uq
import uqkernels.vllm as uqv
from tests.vllm import engines
from tests.vllm.engines import QUESTIONS, engine, messages, sampling
from uqkernels.errors import InputError, UnsupportedError


def assert_reads_as_it_generated(llm, tolerance):
    """The side pass's log-probabilities are those that vLLM's own kernels gave while they generated."""
    chats = [messages(parts) for parts in QUESTIONS]
    outputs = []
    chat = llm.chat
    llm.chat = lambda *args, **kwargs: outputs.extend(found := chat(*args, **kwargs)) or found
    answers = uqv.chat(llm, chats, sampling(logprobs=0))
    for answer, output in zip(answers, outputs, strict=True):
        steps = zip(output.outputs[0].logprobs, answer.token_ids, strict=True)
        assert answer.token_logprob == pytest.approx([step[token].logprob for step, token in steps], abs=tolerance)
    return answers


def assert_near_transformers(answers, folder, tolerance):
    for answer, parts in zip(answers, QUESTIONS, strict=True):
        assert answer.vauq == pytest.approx(engines.expected(folder, parts, answer.token_ids).vauq, abs=tolerance)


def save_int8(source, folder):
    """The decoder's projections as compressed-tensors' W8A8, with a scale for each channel and for each token."""
    shutil.copytree(source, folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
        weights[f"{name}_scale"] = scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "weights": {**int8, "strategy": "channel"},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed",
        "config_groups": {"all": {"targets": ["Linear"], **group}},
        "ignore": ["re:.*lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"],
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_quantised_weights(checkpoint, tmp_path):
    with engine(save_int8(checkpoint("llava"), tmp_path / "int8")) as llm:
        assert_near_transformers(assert_reads_as_it_generated(llm, 0.05), checkpoint("llava"), 0.05)


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM's FP8 cache on a CPU needs AVX-512")
@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2"])
def test_an_fp8_cache(checkpoint, kind):
    with engine(checkpoint("llava"), kv_cache_dtype=kind) as llm:
        assert_near_transformers(assert_reads_as_it_generated(llm, 0.05), checkpoint("llava"), 0.2)


def test_half_precision(checkpoint):
    with engine(checkpoint("qwen3_vl"), dtype="float16") as llm:
        assert_near_transformers(assert_reads_as_it_generated(llm, 0.02), checkpoint("qwen3_vl"), 0.02)


def test_a_position_that_is_off_by_one_is_caught_in_16_bits(checkpoint):
    with engine(checkpoint("llava"), dtype="bfloat16") as llm:
        chats = [engines.messages(parts) for parts in QUESTIONS]
        assert all(answer.vauq is not None for answer in uqv.chat(llm, chats, sampling()))
        with mock.patch.object(engines.worker(llm).passes.decoder, "position_shift", return_value=1):
            assert all("other keys" in str(x) for x in uqv.chat(llm, chats, sampling(), return_errors=True))


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llava", {"worker_cls": "auto"}, "--worker-cls"),
        ("llava", {"scheduler_cls": None}, "--scheduler-cls"),
        ("llava", {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}, "a KV connector"),
        ("gemma3", {"disable_hybrid_kv_cache_manager": False}, "frees the keys outside a sliding window"),
    ],
)
def test_what_cannot_be_scored_is_refused_at_start_up(checkpoint, family, options, cause):
    with pytest.raises((UnsupportedError, InputError), match=cause), engine(checkpoint(family), **options):
        pass


def test_a_stock_engine_is_refused(checkpoint):
    config = vllm.EngineArgs(checkpoint("llava"), **engines.SMALL).create_engine_config()
    with pytest.raises(InputError, match="engine_options"):
        uqv.generate(mock.Mock(**{"llm_engine.vllm_config": config}), "Hello", vllm.SamplingParams(max_tokens=1))


def test_the_exact_replay_is_refused():
    with pytest.raises(UnsupportedError, match='replay="cached"'):
        uqv.engine_options(uq.VAUQConfig(mask_ratio=0.5))
