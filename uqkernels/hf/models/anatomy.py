"""The parts of a model that scoring needs, and the models that it must refuse."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import GenerationMixin

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.backend import NAME
from uqkernels.hf.models.quantisation import shares_one_scale

# The keyword that takes the cache was renamed within the supported range.
_GENERATION_INPUTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _GENERATION_INPUTS else "past_key_values"

_IMAGE_TOKEN_FIELDS = ("image_token_id", "image_token_index", "video_token_id", "video_token_index")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention")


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

    def refuse(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"cannot score {self.name} with {cause}")

    def check_positions(self, prompt: Tensor, later: Tensor) -> None:
        """Refuse rotary frequencies that differ between the `prompt`'s positions and those of a `later` pass."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        for one in [x for x in rope.values() if isinstance(x, dict)] or [rope]:
            kind = one.get("rope_type", "default")
            if "dynamic" not in kind and kind != "longrope":
                continue
            shorter, longer = sorted(int(positions.max()) + 1 for positions in (prompt, later))
            if "dynamic" in kind and longer >= (limit := self.text_config.max_position_embeddings):
                raise self.refuse(f"dynamic RoPE scaling in effect (from {limit} positions on)")
            if kind == "longrope" and shorter <= (limit := one["original_max_position_embeddings"]) < longer:
                raise self.refuse(f"an answer that crosses LongRoPE's switch at {limit} positions")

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
    """Refuses what can be seen without running the model. `observe/prompt.py` refuses the rest after the prefill."""
    model = unwrap(model)
    if not isinstance(model, GenerationMixin):
        raise InputError(f"{type(model).__name__} is not a transformers model that can generate")
    config = model.config
    text = config.get_text_config(decoder=True)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    anatomy = Anatomy(
        model,
        model.get_decoder(),
        text,
        tuple(index for index, kind in enumerate(kinds) if kind in _ATTENTION_LAYERS),
        image_tokens(config),
    )
    if (
        config.is_encoder_decoder
        or getattr(text, "cross_attention_layers", None)
        or getattr(text, "add_cross_attention", 0)
    ):
        raise anatomy.refuse("cross-attention to its input: VAUQ needs image tokens in the decoder's sequence")
    if unknown := set(kinds) - {*_ATTENTION_LAYERS, "linear_attention"}:
        raise anatomy.refuse(f"layers of type {', '.join(sorted(unknown))}")
    if getattr(text, "attn_temperature_tuning", False) and not all(getattr(text, "no_rope_layers", ())):
        raise anatomy.refuse("layers that count positions from the cache's length (attn_temperature_tuning)")
    if text._attn_implementation != NAME:
        raise InputError(
            f'{anatomy.name} runs under "{text._attn_implementation}" attention: load it with '
            f'attn_implementation="{NAME}", or call model.set_attn_implementation("{NAME}")'
        )
    if any(map(shares_one_scale, anatomy.decoder.modules())):
        raise anatomy.refuse(
            "activations that are quantised with one scale for all the rows of a pass, as by quantize_dynamic, so "
            "that a token's logits depend on what it is computed with: quantise only the weights, or scale each token"
        )
    places = set(getattr(model, "hf_device_map", {}).values())
    if len(places) > 1 or len({parameter.device for parameter in anatomy.decoder.parameters()}) > 1:
        raise anatomy.refuse("layers spread over several devices")
    return anatomy
