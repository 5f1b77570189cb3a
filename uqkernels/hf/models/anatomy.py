"""The parts of a model that scoring needs, and the models that it must refuse."""

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.backend import NAME
from uqkernels.hf.models.placement import input_device
from uqkernels.hf.models.quantisation import shares_one_scale

# The keyword that takes the cache was renamed within the supported range.
_GENERATION_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _GENERATION_INPUTS else "past_key_values"

_IMAGE_TOKEN_FIELDS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index")
# A side pass can go on from what the cache holds for these kinds of layer.
RESUMABLE_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention", "conv")
OWN_MASK_LAYERS = ("chunked_attention", "indexed_attention")  # their masks may be tensors, which the decoder makes
_WITHOUT_ATTENTION = ("linear_attention", "conv", "mamba", "mlp", "moe")


def unwrap(model: Any) -> Any:
    """The transformers model inside the wrappers of `torch.compile` and PEFT."""
    while True:
        if "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        else:
            return model


def image_tokens(config: Any) -> tuple[int, ...]:
    """The ids that stand for a piece of an image or a video."""
    tokens = {getattr(config, field, None) for field in _IMAGE_TOKEN_FIELDS}
    return tuple(token for token in tokens if isinstance(token, int))


def _layer_kinds(text_config: Any) -> list[str]:
    return getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers


def _decoder(model: Any) -> nn.Module:
    """The stack of layers without the output projection, which Llama 4's `get_decoder` includes."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if isinstance(decoder, GenerationMixin) else decoder


def _decoder_config(config: Any) -> Any:
    """The usual names in a configuration of BART's kind stand for its encoder, so a copy gets the decoder's values."""
    text = config.get_text_config(decoder=True)
    if hasattr(text, "decoder_layers") and hasattr(text, "decoder_attention_heads"):
        text = copy.copy(text)
        text.num_hidden_layers, text.num_attention_heads = text.decoder_layers, text.decoder_attention_heads
    return text


@dataclass(frozen=True)
class Anatomy:
    model: Any
    decoder: nn.Module
    text_config: Any
    attention_layers: tuple[int, ...]
    image_tokens: tuple[int, ...]

    keeps_prompt_states: ClassVar[bool] = True  # whether the engine can record the prompt's hidden states

    @property
    def name(self) -> str:
        return type(self.model).__name__

    @property
    def depth(self) -> int:
        return self.text_config.num_hidden_layers

    @property
    def recurrent(self) -> bool:
        """Whether some layers carry a state, which has no keys to reuse and which a masked token still moves."""
        return len(self.attention_layers) < self.depth

    @property
    def engine_options(self) -> dict[str, Any]:
        """The engine's settings that change the model's numbers and that its weights do not show."""
        return {}

    @property
    def has_encoder(self) -> bool:
        return self.model.config.is_encoder_decoder

    @property
    def has_two_way_prompt(self) -> bool:
        """Whether all of a prompt's tokens see each other both ways, which they can do only within one pass."""
        return self.model.config.model_type == "paligemma"

    @functools.cached_property
    def device(self) -> torch.device:
        """Where the inputs go, and where the results of a side pass are gathered."""
        return input_device(self.model)

    @functools.cached_property
    def layer_kinds(self) -> list[str]:
        return _layer_kinds(self.text_config)

    @functools.cached_property
    def shared_keys(self) -> dict[int, int]:
        """The last layers of Gemma 3n and Gemma 4 have no keys. For each, the layer whose keys it reads."""
        first = self.depth - (getattr(self.text_config, "num_kv_shared_layers", 0) or 0)
        last = {kind: layer for layer, kind in enumerate(self.layer_kinds[:first])}
        return {layer: last[self.layer_kinds[layer]] for layer in range(first, self.depth)}

    @functools.cached_property
    def plain_length(self) -> int | None:
        """Up to this many columns, Llama 4's attention is plain. Then it has chunks, and scales queries by column."""
        text, limits = self.text_config, []
        if "chunked_attention" in self.layer_kinds:
            limits.append(text.attention_chunk_size)
        if getattr(text, "attn_temperature_tuning", False) and not all(text.no_rope_layers):
            limits.append(text.floor_scale - 1)
        return min(limits, default=None)

    @property
    def deepstack_depth(self) -> int:
        """After how many of its first layers the decoder adds more of an image's features, as Qwen3-VL's does."""
        return len(getattr(getattr(self.model.config, "vision_config", None), "deepstack_visual_indexes", None) or ())

    def _rotations(self) -> list[dict[str, Any]]:
        """The settings of those rotary embeddings whose frequencies depend on the highest position in a pass."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        found = [x for x in rope.values() if isinstance(x, dict)] or [rope]
        return [one for one in found if "dynamic" in (kind := one.get("rope_type", "default")) or kind == "longrope"]

    @property
    def rescales_rotation(self) -> bool:
        return bool(self._rotations())

    def states(self, x: Tensor) -> Tensor:
        """A layer's output as [B, T, hidden] on `device`. Gemma 3n and Qwen4 carry several streams of that size."""
        x, width = (x[0] if x.dim() == 4 else x).to(self.device), self.text_config.hidden_size
        return x if x.shape[-1] <= width or x.shape[-1] % width else x.unflatten(-1, (-1, width)).mean(-2)

    def refuse(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"cannot score {self.name} with {cause}")

    def require_no_encoder(self, what: str) -> None:
        if self.has_encoder:
            raise UnsupportedError(
                f"{what} needs a chat model, and {self.name} is an encoder-decoder: use ask, uq.generate, "
                "or run with no --methods"
            )

    @property
    def heads(self) -> int:
        """The query heads of a decoder layer."""
        return self.text_config.num_attention_heads

    def check_positions(self, prompt: Tensor, later: Tensor) -> None:
        """Refuse rotary frequencies that differ between the `prompt`'s positions and those of a `later` pass."""
        for one in self._rotations():
            kind = one["rope_type"]
            shorter, longer = sorted(int(positions.max()) + 1 for positions in (prompt, later))
            if "dynamic" in kind and longer >= (limit := self.text_config.max_position_embeddings):
                raise self.refuse(f"dynamic RoPE scaling in effect (from {limit} positions on): shorten the prompt")
            if kind == "longrope" and shorter <= (limit := one["original_max_position_embeddings"]) < longer:
                raise self.refuse(f"an answer that crosses LongRoPE's switch at {limit} positions: shorten the prompt")

    def adapters(self) -> list[tuple[Any, ...]]:
        """Which PEFT adapters are in force. PEFT picks them per row (`adapter_names`) through hooks."""
        if not hasattr(self.model, "peft_config"):
            return []
        return [
            (tuple(module.active_adapters), module.disable_adapters, len(module._forward_pre_hooks))
            for module in self.model.modules()
            if hasattr(module, "adapter_layer_names")
        ]


def examine(model: Any) -> Anatomy:
    """Refuses what can be seen without running the model. `observe/prefill.py` refuses the rest after the prefill."""
    model = unwrap(model)
    if not isinstance(model, GenerationMixin):
        raise InputError(f"{type(model).__name__} is not a transformers model that can generate")
    config = model.config
    text = _decoder_config(config)
    anatomy = Anatomy(
        model,
        _decoder(model),
        text,
        tuple(index for index, kind in enumerate(_layer_kinds(text)) if kind not in _WITHOUT_ATTENTION),
        image_tokens(config),
    )
    crosses = getattr(text, "cross_attention_layers", None) or getattr(text, "add_cross_attention", 0)
    if crosses and not anatomy.has_encoder:
        raise anatomy.refuse(
            "cross-attention layers among its decoder's own, which are not supported yet: "
            "use one of the families in docs/models.md"
        )
    if text._attn_implementation != NAME:
        raise InputError(
            f'{anatomy.name} runs under "{text._attn_implementation}" attention: load it with '
            f'attn_implementation="{NAME}", or call model.set_attn_implementation("{NAME}")'
        )
    head = model.get_output_embeddings()
    if any(map(shares_one_scale, (*anatomy.decoder.modules(), *(() if head is None else head.modules())))):
        raise anatomy.refuse(
            "activations that are quantised with one scale for all the rows of a pass, as by quantize_dynamic, so "
            "that a token's logits depend on what it is computed with: quantise only the weights, or scale each token"
        )
    return anatomy
