"""All that we use of vLLM's internals, and how it differs between versions.

vLLM promises no stability for any of this. `RELIED_ON` lists it, `check` holds the installed vLLM to that list at
start-up, and a test holds the newest supported version's source to it. vLLM is imported only inside the functions.
"""

import dataclasses
import importlib
import inspect
from typing import Any

from uqkernels.errors import UnsupportedError

SUPPORTED = "0.32 to 0.35"

# Each function or method, with the parameters that we pass, in order. A `*` starts those that we pass by name.
# For a class that only holds data, these are its fields.
RELIED_ON: dict[str, tuple[str, ...]] = {
    "v1.core.sched.scheduler:Scheduler.schedule": (),
    "v1.core.sched.scheduler:Scheduler.has_requests": (),
    "v1.core.sched.scheduler:Scheduler.get_num_unfinished_requests": (),
    "v1.core.sched.scheduler:Scheduler.shutdown": (),
    "v1.core.sched.scheduler:Scheduler.update_from_output": ("scheduler_output", "model_runner_output"),
    "v1.core.sched.scheduler:Scheduler._update_request_with_output": ("request", "new_token_ids"),
    "v1.core.sched.scheduler:Scheduler._preempt_request": ("request", "timestamp", "drop_stale_output"),
    "v1.core.sched.scheduler:Scheduler._free_request": ("request", "delay_free_blocks"),
    "v1.core.sched.scheduler:Scheduler._free_blocks": ("request",),
    "v1.core.sched.output:SchedulerOutput.make_empty": (),
    "v1.core.kv_cache_manager:KVCacheManager.get_block_ids": ("request_id",),
    "v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.get_num_skipped_tokens": ("num_computed_tokens",),
    "v1.engine:EngineCoreOutput": (
        "*", "request_id", "new_token_ids", "new_logprobs", "finish_reason", "stop_reason", "kv_transfer_params",
        "trace_headers", "routed_experts", "new_sampling_mask", "spec_decode_metrics",
    ),
    "v1.engine:EngineCoreOutputs": ("*", "outputs"),
    "v1.engine.detokenizer:IncrementalDetokenizer.from_new_request": ("tokenizer", "request"),
    "v1.engine.detokenizer:IncrementalDetokenizer.update": ("new_token_ids", "stop_terminated"),
    "v1.engine.detokenizer:IncrementalDetokenizer.num_output_tokens": (),
    "v1.engine.output_processor:OutputProcessor.process_outputs": ("engine_core_outputs",),
    "v1.engine.output_processor:RequestState.__init__": ("*", "request_index"),
    "v1.outputs:ModelRunnerOutput": ("req_ids",),
    "v1.outputs:LogprobsLists.slice_request": ("req_idx", "num_positions"),
    "v1.outputs:AsyncModelRunnerOutput.get_output": (),
    "v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin._set_active_loras": (
        "prompt_lora_mapping", "token_lora_mapping", "lora_requests",
    ),
    "v1.worker.gpu_worker:Worker.determine_available_memory": (),
    "v1.worker.gpu_worker:Worker.initialize_from_config": ("kv_cache_config",),
    "v1.worker.gpu_worker:Worker.compile_or_warm_up_model": (),
    "v1.worker.gpu_worker:Worker.execute_model": ("scheduler_output",),
    "v1.worker.gpu_worker:Worker.get_model": (),
    "v1.attention.backends.flash_attn:FlashAttentionImpl.do_kv_cache_update": (
        "layer", "key", "value", "kv_cache", "slot_mapping",
    ),
    "v1.attention.backends.flash_attn:FlashAttentionImpl.forward": ("layer", "query", "key", "value", "*", "output"),
    "model_executor.models.interfaces:SupportsMRoPE.get_mrope_input_positions": ("input_tokens", "mm_features"),
    "forward_context:set_forward_context": (
        "attn_metadata", "vllm_config", "*", "num_tokens", "slot_mapping", "skip_compiled", "is_padding",
        "cudagraph_runtime_mode", "batch_descriptor",
    ),
    "forward_context:BatchDescriptor": ("*", "num_tokens", "num_active_loras"),
    "multimodal.inputs:PlaceholderRange": ("*", "offset", "length", "is_embed"),
    "multimodal.inputs:MultiModalFeatureSpec": ("*", "modality", "mm_position"),
    "multimodal.utils:strip_covered_mm_data": ("mm_features", "num_computed_tokens", "*", "uses_mrope"),
    "entrypoints.openai.chat_completion.serving:OpenAIServingChat.create_chat_completion": ("request", "raw_request"),
    "entrypoints.openai.chat_completion.serving:OpenAIServingChat.render_chat_request": ("request",),
    "entrypoints.openai.chat_completion.serving:OpenAIServingChat._effective_chat_template_kwargs": ("request",),
    "entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": ("*", "vllm_xargs", "use_beam_search"),
    "entrypoints.serve.engine.serving:BaseServing.create_error_response": ("message", "*", "param"),
    "entrypoints.serve.engine.serving:BaseServing._maybe_get_adapters": ("request", "supports_default_mm_loras"),
    "entrypoints.cli.serve:ServeSubcommand.cmd": ("args",),
    "entrypoints.cli.serve:ServeSubcommand.validate": ("args",),
    "entrypoints.cli.serve:ServeSubcommand.subparser_init": ("subparsers",),
    "entrypoints.llm:LLM.from_engine_args": ("engine_args",),
}  # fmt: skip
# These import only with a GPU's libraries or the server's, so the test alone checks them.
_NOT_AT_START_UP = ("v1.attention.backends.flash_attn", "entrypoints")


def takes(parameters: list[str], wanted: tuple[str, ...]) -> bool:
    """Whether something with these `parameters`, after any `self` or `cls`, can be called as `RELIED_ON` says."""
    parameters = [name for name in parameters if name not in ("self", "cls")]
    in_order = wanted[: wanted.index("*")] if "*" in wanted else wanted
    return tuple(parameters[: len(in_order)]) == in_order and set(wanted) - {"*"} <= set(parameters)


def check() -> None:
    """Refuses a vLLM that lacks something in `RELIED_ON`."""
    import vllm

    for name, wanted in RELIED_ON.items():
        if name.startswith(_NOT_AT_START_UP):
            continue
        module, _, path = name.partition(":")
        try:
            found: Any = importlib.import_module(f"vllm.{module}")
            for part in path.split("."):
                found = getattr(found, part)
            fits = takes(list(inspect.signature(found).parameters), wanted)
        except (ImportError, AttributeError):
            fits = False
        if not fits:
            raise UnsupportedError(f"vLLM {vllm.__version__} has changed {path}: uqkernels works with vLLM {SUPPORTED}")


def block_size(group: Any) -> int:
    """The tokens in a block of one group of layers. It moved from the group's spec to the group in 0.35."""
    return getattr(group, "kv_cache_spec", group).block_size


def no_output(kind: Any) -> Any:
    """A `ModelRunnerOutput` of class `kind` for no requests. 0.35 dropped the field `req_id_to_index`."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind([], **({"req_id_to_index": {}} if "req_id_to_index" in names else {}))


def keeping_old_keys(specs: dict[str, Any]) -> dict[str, Any]:
    """0.32's cache specs, changed so that sliding-window layers keep the keys that have left the window.

    `--disable-hybrid-kv-cache-manager` does this only if the model has other layers too. 0.35 has no such specs and
    does not call this, so there a model with nothing but sliding layers is refused.
    """
    interface = importlib.import_module("vllm.v1.kv_cache_interface")
    if any(type(spec) is not interface.SlidingWindowSpec for spec in specs.values()):
        return specs
    shared = ("block_size", "num_kv_heads", "head_size", "head_size_v", "dtype", "kv_quant_mode", "sliding_window")
    return {
        layer: interface.FullAttentionSpec(**{name: getattr(spec, name) for name in shared})
        for layer, spec in specs.items()
    }


def attention_settings(layer: Any) -> Any:
    """What holds a layer's soft cap, sinks and slopes. For Gemma 3 on an H100, its `impl` only wraps two others."""
    return getattr(layer.impl, "general_impl", layer.impl)
