"""The weights that a fused block multiplies by: the model's own, or 16-bit copies where those lose nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uqkernels.ops import cpu


class Weights:
    """Binds one block's linear layers to the kernel, and keeps their copies for as long as they are up to date."""

    def __init__(self, narrow: bool) -> None:
        self.narrow = narrow
        self._stamp: int | None = None
        self._chosen: dict[tuple[int, ...], list[Tensor]] = {}
        self._edges: list[tuple[Tensor, Tensor, Tensor]] = []  # each copied weight, and its first row and column then

    def keep_if(self, stamp: int | None) -> None:
        """Drop the copies unless the block's parameters still have this `cpu.stamp`, and their edges."""
        if stamp != self._stamp or not self.edges_match():
            self._stamp, self._chosen, self._edges = stamp, {}, []

    def edges_match(self) -> bool:
        """A write to a whole row or column, as for a token, a head or a neuron, shows in the first column or row."""
        return all(weight[0].equal(row) and weight[:, 0].equal(column) for weight, row, column in self._edges)

    def _choose(self, weights: list[Tensor]) -> list[Tensor]:
        for dtype in (torch.bfloat16, torch.float16) if self.narrow else ():
            copies = [copy for weight in weights if (copy := cpu.packed(weight, dtype)) is not None]
            if len(copies) == len(weights):
                self._edges += [(weight, weight[0].clone(), weight[:, 0].clone()) for weight in weights]
                return copies
        return weights

    def bind(
        self,
        layers: Sequence[nn.Linear],
        norm: cpu.Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> cpu.BoundLinear:
        weights: list[Tensor] = [layer.weight for layer in layers]
        key = tuple(map(id, weights))
        if key not in self._chosen:
            self._chosen[key] = self._choose(weights)
        biases = [layer.bias for layer in layers]
        return cpu.BoundLinear(self._chosen[key], biases, list(map(len, weights)), norm, activation, gated)
