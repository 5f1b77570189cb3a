"""vLLM's model, run on rows of our own with our attention in place of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from uqkernels.hf import patching
from uqkernels.vllm import refusals, versions
from uqkernels.vllm.device.cache import LayerCache
from uqkernels.vllm.device.compiled import ModelCall

# Takes a layer's index, its queries [R, H, D], its keys and values [R, Hkv, D], and the output [R, H, D] to fill.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor], object]


def _state(output: Any) -> Tensor:
    """Most of vLLM's layers leave it to the next norm to add the residual."""
    return output if isinstance(output, Tensor) else output[0] if output[1] is None else output[0] + output[1]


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
        self.model, self._config = model, vllm_config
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
        self.device = self.caches[0].layer.kv_cache.device
        first = next(iter(cached))
        stack = next(
            (path for path, own in modules.items() if first.startswith(f"{path}.") and isinstance(own, nn.ModuleList)),
            "",
        )
        self._blocks, self._norm = modules[stack], modules.get(f"{stack.rpartition('.')[0]}.norm")

    def position_shift(self, prompt: list[int], features: list[Any]) -> int:
        """A text token's position less its column, after the last image. M-RoPE packs an image into fewer positions."""
        return int(self.model.get_mrope_input_positions(prompt, features)[1]) if features else 0

    def uncompiled_call(self, rows: int) -> ModelCall:
        config, new = self._config.model_config, functools.partial(torch.empty, device=self.device)
        ids = new(rows, dtype=torch.int64) if getattr(self.model, "requires_raw_input_tokens", False) else None
        positions = new((config.mrope_num_dims, rows) if config.uses_mrope else rows, dtype=torch.int64)
        return ModelCall(ids, new((rows, config.get_inputs_embeds_size()), dtype=config.dtype), positions)

    def _fill(self, call: ModelCall, ids: Tensor, positions: Tensor) -> None:
        """The rows after ours get token 0. They are embedded too, since LoRA's kernels take all of a call's rows."""
        if padding := call.rows - len(ids):
            ids, positions = F.pad(ids, (0, padding)), F.pad(positions, (0, padding))
        call.positions.copy_(positions)
        if call.input_ids is not None:
            call.input_ids.copy_(ids)
        if call.inputs_embeds is not None:
            call.inputs_embeds.copy_(self.model.embed_input_ids(ids))
        if call.is_padding is not None:
            call.is_padding.fill_(False)

    def forward(
        self, call: ModelCall, ids: Tensor, positions: Tensor, attend: Attend, state_layers: Sequence[int] = (),
        keep: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """The head's input [R, hidden], and what `keep` makes of the states after each of `state_layers` layers.

        States need a `call` that is not compiled. As in transformers, the last has been through the final norm.
        """
        depth, states = len(self.caches), {}

        def attention(index: int, _: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> None:
            attend(index, q, k, v, more["output"])

        def keep_state(count: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            states[count] = keep(_state(output))  # now, since the next layer writes to both of its parts
            return output

        # Compiled code and its CUDA graphs stop at each layer's `impl.forward`, which runs as Python.
        overrides = [(own.layer.impl, "forward", functools.partial(attention, i)) for i, own in enumerate(self.caches)]
        inner = (count for count in state_layers if 0 < count < depth)
        overrides += [(self._blocks[count - 1], "forward", functools.partial(keep_state, count)) for count in inner]
        context = set_forward_context(
            None, self._config, num_tokens=call.rows, skip_compiled=not call.compiled, is_padding=call.is_padding,
            cudagraph_runtime_mode=CUDAGraphMode.NONE if call.graph is None else CUDAGraphMode.PIECEWISE,
            batch_descriptor=call.graph, slot_mapping={},  # with no slots, nothing in the model writes to the cache
        )  # fmt: skip
        with patching.override_all(overrides), _keeping_buffers(self.model), context:
            self._fill(call, ids, positions)
            if 0 in state_layers:
                states[0] = keep(call.inputs_embeds)  # type: ignore[arg-type]
            output = self.model(
                input_ids=call.input_ids, positions=call.positions, intermediate_tensors=None,
                inputs_embeds=call.inputs_embeds,
            )  # fmt: skip
        hidden = output if isinstance(output, Tensor) else output[0]  # the rest is for a draft model
        return hidden, [keep(hidden) if count in (depth, -1) else states[count] for count in state_layers]

    def shows_states(self) -> bool:
        """Whether `_state` reads this model's layers rightly: then the final norm makes the head's input of it."""
        outputs, zeros = [], torch.zeros(2, dtype=torch.int64, device=self.device)

        def keep_output(forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            with contextlib.suppress(TypeError, IndexError, RuntimeError):
                outputs.append(_state(output).clone())
            return output

        if self._norm is None:
            return False
        with patching.override(self._blocks[-1], "forward", keep_output):
            hidden, _ = self.forward(self.uncompiled_call(2), zeros, zeros, lambda _, q, k, v, out: out.fill_(0.1))
        return bool(outputs) and torch.allclose(self._norm(outputs[0]), hidden, 0.05, 0.05)
