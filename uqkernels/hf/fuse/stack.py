"""A whole decoder as fused layers, which the decode loop and its side passes call with no Python in between.

`hf/loop/trial.py` holds a stack to the decoder's own forward pass before it uses one.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.engine.layers import CpuLayers, GpuLayers, LayerCache, LayerParts, Layers
from uqkernels.engine.rows import Rows
from uqkernels.hf.fuse import recognition
from uqkernels.hf.fuse.blocks import Arguments, FusedLayer
from uqkernels.hf.fuse.forward import fused_forward
from uqkernels.ops import _dispatch, cpu_layers

_ALLOWED = "_uqkernels_fused"  # an attribute of the decoder, so that a copy of the model has it too
_CHILDREN = {"embed_tokens", "layers", "norm", "rotary_emb"}
_KNOWN_CONSTANTS = {"scaling", "sliding_window"}  # of a layer's attention. The window comes from its mask.

# What was last found out about each decoder, by whoever examined it.
examined: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def allow(module: nn.Module) -> None:
    if module._modules.keys() == _CHILDREN:
        vars(module)[_ALLOWED] = True
        examined.pop(module, None)


def forbid(module: nn.Module) -> None:
    vars(module).pop(_ALLOWED, None)
    examined.pop(module, None)


@dataclass(frozen=True)
class Stack:
    layers: Layers
    depth: int
    rotary: nn.Module
    norm: nn.Module
    multimodal: bool  # its rotary embedding takes three positions for each token
    cpu_plans: Sequence[tuple[Any, FusedLayer]] = ()  # each layer's `FusedForward`, and the plan that it had

    def is_current(self) -> bool:
        """False once a layer has found a write to its weights, and made new copies."""
        return all(forward.plan() is plan for forward, plan in self.cpu_plans)

    def rotation(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.multimodal:  # A fourth axis, in front, is for masks.
            positions = positions.expand(3, -1, -1) if positions.dim() == 2 else positions[-3:]
        cos, sin = self.rotary(x, positions)
        return cos[0].contiguous(), sin[0].contiguous()

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        deepstack: Sequence[Tensor],
        rows: Rows,
        caches: Sequence[LayerCache],
        state_layers: Sequence[int],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """`x` [T, hidden] through a layer for each of `caches`. Returns the last states, and those of `state_layers`.

        As in transformers, the states after the last layer have been through the final norm.
        """
        rotation, states, first = self.rotation(x, positions), {0: x}, 0
        stops = {*state_layers, *range(1, len(deepstack) + 1), len(caches)}
        for stop in sorted(stop for stop in stops if 0 < stop <= len(caches)):
            states[stop] = x = self.layers.run(first, caches[first:stop], x, rotation, rows)
            x, first = x + deepstack[stop - 1] if stop <= len(deepstack) else x, stop
        if first == self.depth:
            states[-1] = states[first] = x = self.norm(x)
        return x, states


def _scale(arguments: Arguments, head_size: int) -> float | None:
    """None if the layer asks its attention for anything but a scale and a window."""
    constants = arguments.constants
    if any(value for name, value in constants.items() if name not in _KNOWN_CONSTANTS):
        return None
    return constants.get("scaling") or head_size**-0.5


def _suits_a_gpu(parts: LayerParts, like: Tensor) -> bool:
    linears = (*parts.projections, parts.mix, *parts.expand, parts.contract)
    tensors: list[Tensor] = [x for own in linears for x in own.parameters()]
    tensors += [norm.weight for norm in (*parts.norms, *parts.head_norms) if norm.weight is not None]
    return (
        parts.head_size <= 256
        and not any(norm.centre or norm.bias is not None for norm in parts.norms)
        and all((x.dtype, x.device) == (like.dtype, like.device) and x.is_contiguous() for x in tensors)
    )


def _on_a_gpu(blocks: Sequence[nn.Module], like: Tensor) -> Layers | None:
    layers, scales = [], []
    for block in blocks:
        if (found := recognition.decoder_layer(block)) is None or not _suits_a_gpu(found[0], like):
            return None
        if (scale := _scale(found[1], found[0].head_size)) is None:
            return None
        layers.append(found[0])
        scales.append(scale)
    return GpuLayers(layers, scales)


def _on_a_cpu(plans: Sequence[Any]) -> Layers | None:
    if not all(isinstance(plan, FusedLayer) and plan.rotary for plan in plans):
        return None
    if len({(plan.heads, plan.kv_heads, plan.head_size, plan.expand.width) for plan in plans}) > 1:
        return None
    layers = []
    for plan in plans:
        if (scale := _scale(plan.arguments, plan.head_size)) is None:
            return None
        layers.append(
            cpu_layers.BoundLayer(plan.project, plan.mix, plan.expand, plan.contract, plan.q_norm, plan.k_norm, scale)
        )
    return CpuLayers(layers)


def stack_of(decoder: Any) -> Stack | None:
    """For a decoder that `uq.fuse` has seen, if all its layers are standard. The caller has ruled out hooks."""
    if not vars(decoder).get(_ALLOWED) or decoder._modules.keys() != _CHILDREN:
        return None
    like = decoder.norm.weight
    plans: list[Any] = []
    if like.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    if _dispatch.is_gpu(like.device):
        layers = _on_a_gpu(decoder.layers, like)
    else:
        plans = [(forward, forward and forward.plan()) for forward in map(fused_forward, decoder.layers)]
        layers = _on_a_cpu([plan for _, plan in plans])
    if layers is None:
        return None
    multimodal = hasattr(decoder.rotary_emb, "mrope_section")
    return Stack(layers, len(decoder.layers), decoder.rotary_emb, decoder.norm, multimodal, plans)
