"""vLLM's model, run on rows of our own with our attention in place of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.forward_context import set_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import Attention

from uqkernels.hf import patching
from uqkernels.vllm import refusals, versions
from uqkernels.vllm.cache import LayerCache

# Takes a layer's index, its queries [T, H, D], and its keys and values [T, Hkv, D]. Returns [T, H, D].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _state(output: Any) -> Tensor:
    """Most of vLLM's layers leave it to the next norm to add the residual."""
    return output if isinstance(output, Tensor) else output[0] if output[1] is None else output[0] + output[1]


def _without_adapter(base_layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return base_layer(*args, **kwargs)


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Qwen3-VL replaces its buffers for a pass longer than any step. Its CUDA graphs still read the old ones."""
    before = {name: x for name, x in vars(model).items() if isinstance(x, list | Tensor)}
    try:
        yield
    finally:
        vars(model).update(before)


class Decoder:
    """The text side of `model`, whose attention layers are in the cache's `groups`."""

    def __init__(self, model: Any, vllm_config: Any, groups: Sequence[Any]) -> None:
        self._model, self._config = model, vllm_config
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
        modules = dict(model.named_modules())
        cached = {path: own for path, own in modules.items() if getattr(own, "layer_name", None) in group_of}
        depth = vllm_config.model_config.hf_text_config.num_hidden_layers
        if len(cached) != depth or not all(isinstance(layer, Attention) for layer in cached.values()):
            raise refusals.refuse("a decoder whose layers do not each have one ordinary attention")
        self.caches = []
        for layer in cached.values():
            refusals.check_layer(layer)
            group = group_of[layer.layer_name]
            self.caches.append(LayerCache(layer, group, versions.block_size(groups[group])))
        self.device, self.heads = self.caches[0].layer.kv_cache.device, self.caches[0].layer.num_heads
        self._adapted = [module for module in modules.values() if isinstance(module, BaseLayerWithLoRA)]
        first = next(iter(cached))
        stack = next(
            (path for path, own in modules.items() if first.startswith(f"{path}.") and isinstance(own, nn.ModuleList)),
            "",
        )
        self._blocks, self._norm = modules[stack], modules.get(f"{stack.rpartition('.')[0]}.norm")

    def position_shift(self, prompt: list[int], features: list[Any]) -> int:
        """A text token's position less its column, after the last image. M-RoPE packs an image into fewer positions."""
        return int(self._model.get_mrope_input_positions(prompt, features)[1]) if features else 0

    @contextlib.contextmanager
    def _base_model(self) -> Iterator[None]:
        """Turns LoRA off. Its layers would apply the adapters of the last batch's rows to ours."""
        with patching.override_all(
            (layer, "forward", functools.partial(_without_adapter, layer.base_layer)) for layer in self._adapted
        ):
            yield

    def forward(
        self, ids: Tensor, positions: Tensor, attend: Attend, state_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The head's input [T, hidden], and the states after each of `state_layers` layers."""
        model, depth, states = self._model, len(self.caches), {}

        def attention(index: int, _: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any) -> Tensor:
            size = self.caches[index].layer.head_size
            return attend(index, *(x.view(len(ids), -1, size) for x in (query, key, value))).flatten(1)

        def keep_state(count: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            states[count] = _state(output).clone()  # the next layer writes to both of its parts
            return output

        overrides = [(cache.layer, "forward", functools.partial(attention, i)) for i, cache in enumerate(self.caches)]
        overrides += [(self._blocks[n - 1], "forward", functools.partial(keep_state, n)) for n in state_layers if n > 0]
        if self._config.model_config.uses_mrope:
            positions = positions.expand(self._config.model_config.mrope_num_dims, -1).contiguous()
        # With no slots, nothing in the model can write to the cache.
        context = set_forward_context(None, self._config, num_tokens=len(ids), slot_mapping={}, skip_compiled=True)
        with patching.override_all(overrides), self._base_model(), _keeping_buffers(model), context:
            embeds = model.embed_input_ids(ids)
            states[0] = embeds.clone() if 0 in state_layers else embeds
            raw_ids = ids if getattr(model, "requires_raw_input_tokens", False) else None
            output = model(input_ids=raw_ids, positions=positions, intermediate_tensors=None, inputs_embeds=embeds)
        hidden = output if isinstance(output, Tensor) else output[0]  # the rest is for a draft model
        if depth in states and not (self._norm and torch.allclose(self._norm(states[depth]), hidden, 0.05, 0.05)):
            raise refusals.refuse("hidden states from this model, whose layers return them in an unknown form")
        states[depth] = states[-1] = hidden  # as in transformers, the last state has been through the final norm
        return hidden, [states[count] for count in state_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        with self._base_model():
            return self._model.compute_logits(hidden)

    def over_all_heads(self, mass: Tensor, by_head: bool) -> Tensor:
        """Under tensor parallelism, each rank has the attention of its own heads only."""
        if self._ranks == 1 or not mass.numel():
            return mass
        return tensor_model_parallel_all_gather(mass, dim=-2) if by_head else tensor_model_parallel_all_reduce(mass)
