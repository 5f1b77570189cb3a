"""Standard decoder layers on fused kernels: an RMS norm, rotary attention, another norm and a gated MLP.

On a CPU any run of layers is one call into C++. On a GPU one row takes four launches a layer beside its attention.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from uqkernels import ops
from uqkernels.engine.rows import Rows
from uqkernels.ops import cpu_layers
from uqkernels.ops._options import AttentionOptions, PackedOptions
from uqkernels.ops.operators.project_heads import project_heads


class LayerCache(NamedTuple):
    """What one layer's attention reads and adds to."""

    k: Tensor  # as `KeyCache.pages` gives them
    v: Tensor
    mass: Tensor | None
    window: int  # 0 for none


class Layers(Protocol):
    def run(
        self, first: int, caches: Sequence[LayerCache], x: Tensor, rotation: tuple[Tensor, Tensor], rows: Rows
    ) -> Tensor:
        """`x` [T, hidden] after one layer for each of `caches`, from `first` on. `rotation` is cos and sin [T, D]."""


class CpuLayers:
    def __init__(self, layers: Sequence[cpu_layers.BoundLayer]) -> None:
        self._stack = cpu_layers.LayerStack(layers)

    def run(
        self, first: int, caches: Sequence[LayerCache], x: Tensor, rotation: tuple[Tensor, Tensor], rows: Rows
    ) -> Tensor:
        options: AttentionOptions | PackedOptions
        if rows.is_step:
            options = AttentionOptions(1.0, kv_len=rows.lengths, block_table=rows.block_table)
        else:
            options = PackedOptions(1.0, **rows.packed())
        self._stack.run(first, caches, x := x.contiguous().clone(), rotation, rows.slots, options)
        return x


class LayerParts(NamedTuple):
    """A layer's own parameters, which the kernels read where they are."""

    norms: tuple[cpu_layers.Norm, cpu_layers.Norm]  # before the attention, and before the MLP
    projections: Sequence[nn.Linear]  # of queries, keys and values
    head_norms: tuple[cpu_layers.Norm, cpu_layers.Norm]
    mix: nn.Linear
    expand: Sequence[nn.Linear]  # with two, the first is a gate
    activation: str | None
    contract: nn.Linear
    head_size: int


class GpuLayers:
    def __init__(self, layers: Sequence[LayerParts], scales: Sequence[float]) -> None:
        self._layers, self._scales = layers, scales

    def run(
        self, first: int, caches: Sequence[LayerCache], x: Tensor, rotation: tuple[Tensor, Tensor], rows: Rows
    ) -> Tensor:
        x = x.contiguous()
        for layer, scale, cache in zip(self._layers[first:], self._scales[first:], caches, strict=False):
            (before, after), (q_norm, k_norm), (gate, up) = layer.norms, layer.head_norms, layer.expand
            weights, biases = ([getattr(own, name) for own in layer.projections] for name in ("weight", "bias"))
            head_norms = (q_norm.weight, k_norm.weight, q_norm.eps)
            q, k, v = project_heads(  # in the order of `HeadsOptions`
                x, before.weight, before.eps, *weights, *biases, *head_norms, *rotation, cache.k, cache.v, rows.slots
            )
            attended = rows.attend(q, k, v, (cache.k, cache.v), cache.mass, scale=scale, window=cache.window or None)
            x = ops.linear(attended.flatten(1), layer.mix.weight, layer.mix.bias, residual=x)
            expanded = ops.linear(
                x, up.weight, up.bias, activation=layer.activation, gate=gate.weight, gate_bias=gate.bias,
                norm="rms", norm_weight=after.weight, eps=after.eps,
            )  # fmt: skip
            x = ops.linear(expanded, layer.contract.weight, layer.contract.bias, residual=x)
        return x
