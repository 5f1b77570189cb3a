"""Recognising a standard block from its children, whatever the model is called. `probe.py` then checks the guess."""

from typing import Any, NamedTuple

import torch
from torch import nn

from uqkernels.engine.layers import LayerParts
from uqkernels.hf import alterations, patching
from uqkernels.hf.fuse import probe
from uqkernels.hf.fuse.blocks import Arguments, FusedLayer
from uqkernels.hf.fuse.forward import Plan
from uqkernels.hf.fuse.linear import FusedLinear
from uqkernels.hf.fuse.weights import Weights
from uqkernels.ops import cpu_layers
from uqkernels.ops.operators.linear import ACTIVATION_FUNCTIONS


class _Layout(NamedTuple):
    """The names that transformers gives to the parts of one kind of layer."""

    norms: tuple[str, str]
    mix: str
    expand: tuple[str, ...]  # with two, the first is a gate
    activation: str
    contract: str
    rotary: bool


_LAYOUTS = (
    # Llama, Mistral, Qwen2, Qwen3 and many other decoders.
    _Layout(
        ("input_layernorm", "post_attention_layernorm"), "o_proj", ("gate_proj", "up_proj"), "act_fn", "down_proj", True
    ),
    # The CLIP and SigLIP vision towers.
    _Layout(("layer_norm1", "layer_norm2"), "out_proj", ("fc1",), "activation_fn", "fc2", False),
)
_PROJECTIONS, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")


class _NotStandard(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotStandard


def belongs_to_another_library(module: nn.Module) -> bool:
    """Whether it is one of PEFT's adapted layers, or accelerate moves its children's weights as it runs."""
    return hasattr(module, "adapter_layer_names") or getattr(getattr(module, "_hf_hook", None), "offload", False)


def _layout(module: nn.Module) -> _Layout | None:
    return next((one for one in _LAYOUTS if module._modules.keys() == {"self_attn", "mlp", *one.norms}), None)


def _has_hooks(module: nn.Module) -> bool:
    """transformers collects outputs with hooks of its own. They do nothing unless attention weights are asked for."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


def may_be_a_block(module: nn.Module) -> bool:
    known = type(module) is nn.Linear or _layout(module) is not None
    return known and patching.instance_method(module, "forward") is None and not _has_hooks(module)


def _linear(module: Any, width: int) -> nn.Linear:
    """`module`, if it is a plain linear layer that takes rows of this `width`."""
    _require(type(module) is nn.Linear and module._parameters.keys() == {"weight", "bias"})
    _require(module.weight.shape[1:] == (width,) and module.weight.numel())
    _require(module.bias is None or module.bias.shape == module.weight.shape[:1])
    return module


def _norm(module: Any, width: int) -> cpu_layers.Norm:
    weight, bias = (module._parameters.get(name) for name in ("weight", "bias"))
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    _require(weight is not None and isinstance(eps, float))
    _require(all(x is None or (x.shape == (width,) and x.is_contiguous()) for x in (weight, bias)))
    return cpu_layers.Norm(weight, bias, eps, centre=isinstance(module, nn.LayerNorm))  # type: ignore[arg-type]


def _activation(module: nn.Module) -> str | None:
    _require(not list(module.parameters()))
    x = torch.cat([torch.linspace(-8, 8, 161), torch.tensor([-1e4, -50, 50, 1e4])])
    y = module(x.clone())
    names = [name for name, own in ACTIVATION_FUNCTIONS.items() if torch.allclose(own(x), y, rtol=1e-6, atol=2e-6)]
    _require(names)
    return names[0]


def _parts(block: Any, layout: _Layout) -> tuple[LayerParts, probe.Seen]:
    attention, mlp = block.self_attn, block.mlp
    for module in block.modules():
        own = module is block or (patching.instance_method(module, "forward") is None and not module.training)
        _require(own and not alterations.class_patched(module) and not module._buffers)
        # Only the attention module's own hook is known to be idle.
        hooked = _has_hooks(module) if module is attention else module._forward_hooks or module._forward_pre_hooks
        _require(module is block or not hooked)
    _require(not (block._parameters or attention._parameters or mlp._parameters))
    _require(mlp._modules.keys() == {*layout.expand, layout.activation, layout.contract})
    head_norms = _HEAD_NORMS if layout.rotary and "q_norm" in attention._modules else ()
    _require(attention._modules.keys() == {*_PROJECTIONS, layout.mix, *head_norms})

    size, width = getattr(attention, "head_dim", 0), getattr(attention.q_proj, "in_features", 0)
    projections = [_linear(attention._modules[name], width) for name in _PROJECTIONS]
    q, k, v = (len(layer.weight) for layer in projections)
    _require(isinstance(size, int) and size and k == v and k % size == 0 and q % k == 0)
    _require(size % 2 == 0 or not layout.rotary)
    q_norm, k_norm = [_norm(attention._modules[name], size) for name in head_norms] or [cpu_layers.Norm()] * 2
    _require(q_norm.eps == k_norm.eps and not any(one.centre or one.bias is not None for one in (q_norm, k_norm)))
    first, second = (_norm(block._modules[name], width) for name in layout.norms)
    expand = [_linear(mlp._modules[name], width) for name in layout.expand]
    mix, contract = (
        _linear(attention._modules[layout.mix], q),
        _linear(mlp._modules[layout.contract], len(expand[0].weight)),
    )
    _require(len(mix.weight) == len(contract.weight) == width and len(expand[0].weight) == len(expand[-1].weight))
    activation = _activation(mlp._modules[layout.activation])

    seen = probe.watch(block, width, size, layout.rotary)
    if seen is None:
        raise _NotStandard
    return LayerParts((first, second), projections, (q_norm, k_norm), mix, expand, activation, contract, size), seen


def _layer(block: Any, layout: _Layout, weights: Weights) -> FusedLayer:
    (parts, seen), attention = _parts(block, layout), block.self_attn
    heads, kv_heads = (len(layer.weight) // parts.head_size for layer in parts.projections[:2])
    if not layout.rotary:  # A vision tower's hundreds of rows are bound by arithmetic, so a copy would gain nothing.
        weights = Weights(narrow=False)
    fused = FusedLayer(
        attention, vars(attention.config), seen.arguments, heads, kv_heads, parts.head_size, layout.rotary,
        *parts.head_norms,
        project=weights.bind(parts.projections, parts.norms[0]),
        mix=weights.bind([parts.mix]),
        expand=weights.bind(parts.expand, parts.norms[1], parts.activation, gated=len(parts.expand) == 2),
        contract=weights.bind([parts.contract]),
    )  # fmt: skip
    _require(seen.agrees_with(fused))
    return fused


def decoder_layer(block: nn.Module) -> tuple[LayerParts, Arguments] | None:
    """The parts of a standard decoder layer on any device, and what it gives its attention. No number is compared."""
    try:
        _require(_layout(block) is _LAYOUTS[0])
        parts, seen = _parts(block, _LAYOUTS[0])
    except _NotStandard:
        return None
    return parts, seen.arguments


def _lone_linear(block: Any, weights: Weights) -> FusedLinear:
    layer = _linear(block, block.in_features)
    _require(not alterations.class_patched(layer))
    fused, x = FusedLinear(weights.bind([layer]), layer.in_features), probe.noise(2, layer.in_features)
    _require(probe.close(fused.product(x), nn.Linear.forward(layer, x)))
    return fused


def plan(block: nn.Module, weights: Weights) -> Plan | None:
    """The fused form of a block whose parameters are all float32 on the CPU, if it has one that gives its output."""
    try:
        if type(block) is nn.Linear:
            return _lone_linear(block, weights)
        return None if (layout := _layout(block)) is None else _layer(block, layout, weights)
    except _NotStandard:
        return None
