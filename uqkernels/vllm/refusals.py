"""The engines and attention layers that cannot be scored. Each is refused by name, before the first request."""

from typing import Any

from uqkernels.errors import UnsupportedError
from uqkernels.vllm.versions import attention_settings

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_PLAIN_CACHES = ("auto", "float16", "bfloat16")


def refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(f"cannot score inside vLLM with {cause}. The proxy, `uqkernels serve --upstream`, may help")


def _refuse_any(causes: dict[str, Any]) -> None:
    if found := [cause for cause, present in causes.items() if present]:
        raise refuse(" or ".join(found))


def check_config(config: Any, platform: Any) -> None:
    """What shows in vLLM's configuration, so that the refusal comes before the weights are loaded."""
    model, parallel, images = config.model_config, config.parallel_config, config.model_config.multimodal_config
    in_shared_memory = images is not None and images.mm_processor_cache_type == "shm"
    _refuse_any({
        f"the platform {platform.device_type}": not (platform.is_cpu() or platform.is_cuda_alike()),
        "a model that does not generate text token by token": model.runner_type != "generate" or model.is_diffusion,
        "an encoder-decoder model": model.is_encoder_decoder,
        "Mamba or linear-attention layers, as Qwen3.5 has": model.is_hybrid or model.is_attention_free,
        "multi-head latent attention (MLA)": model.use_mla,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "data parallelism for a mixture of experts": parallel.data_parallel_size > 1 and model.is_moe,
        "the Ray executor": parallel.distributed_executor_backend == "ray",
        "a KV connector": config.kv_transfer_config is not None,
        "LoRA on a mixture of experts": config.lora_config is not None and model.is_moe,
        "pruned video tokens": images is not None and images.is_multimodal_pruning_enabled(),
        "M-RoPE and --mm-processor-cache-type shm": model.uses_mrope and in_shared_memory,
    })  # fmt: skip


def check_layer(layer: Any) -> None:
    """One of the decoder's `Attention` layers."""
    quantised = layer.kv_cache_dtype not in _PLAIN_CACHES
    _refuse_any({
        f"attention of the kind {type(layer).__name__}": type(layer).__name__ != "Attention",
        "layers that share another layer's keys": layer.kv_sharing_target_layer_name is not None,
        "ALiBi": getattr(attention_settings(layer), "alibi_slopes", None) is not None,
        "keys and values of different sizes": layer.head_size != layer.head_size_v,
        f"a cache of type {layer.kv_cache_dtype}": quantised and layer.kv_cache_dtype not in FP8_CACHES,
        "an FP8 cache with a scale for each head": quantised and layer._k_scale.numel() > 1,
    })  # fmt: skip
