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

    def keep_if(self, stamp: int | None) -> None:
        """Drop the copies unless the block's parameters still have this `cpu.stamp`."""
        if stamp != self._stamp:
            self._stamp, self._chosen = stamp, {}

    def _choose(self, weights: list[Tensor]) -> list[Tensor]:
        for dtype in (torch.bfloat16, torch.float16) if self.narrow else ():
            copies = [copy for weight in weights if (copy := cpu.packed(weight, dtype)) is not None]
            if len(copies) == len(weights):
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
