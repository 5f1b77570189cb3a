"""The weights that a fused block multiplies by: the model's own, or 16-bit copies where those lose nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uqkernels.hf.fuse.requests import reads_copies
from uqkernels.ops import cpu_layers


class _OnCopies(cpu_layers.BoundLinear):
    """A product on 16-bit copies, which hands a call that may not read those to `on_weights`."""

    on_weights: cpu_layers.BoundLinear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().__call__(x, residual) if reads_copies() else self.on_weights(x, residual)


class Weights:
    """Binds one block's linear layers to the kernel, and keeps their copies for as long as they are up to date."""

    def __init__(self, narrow: bool) -> None:
        self.narrow = narrow
        self._chosen: dict[tuple[int, ...], list[Tensor]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []  # each copied weight, and its copy
        self._stamp: object = None

    def keep_if(self, stamp: object) -> None:
        """Drop the copies unless the block's parameters still have this stamp, and the same values."""
        if stamp != self._stamp or not self.are_current():
            self._stamp, self._chosen, self._copies = stamp, {}, []

    def are_current(self) -> bool:
        """Compares every value."""
        return all(cpu_layers.is_packed(weight, copy) for weight, copy in self._copies)

    def _choose(self, weights: list[Tensor]) -> list[Tensor]:
        for dtype in (torch.bfloat16, torch.float16) if self.narrow else ():
            copies = [copy for weight in weights if (copy := cpu_layers.packed(weight, dtype)) is not None]
            if len(copies) == len(weights):
                self._copies += zip(weights, copies, strict=True)
                return copies
        return weights

    def bind(
        self,
        layers: Sequence[nn.Linear],
        norm: cpu_layers.Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> cpu_layers.BoundLinear:
        weights: list[Tensor] = [layer.weight for layer in layers]
        key = tuple(map(id, weights))
        if key not in self._chosen:
            self._chosen[key] = self._choose(weights)
        rest = ([layer.bias for layer in layers], list(map(len, weights)), norm, activation, gated)
        on_weights = cpu_layers.BoundLinear(weights, *rest)
        if self._chosen[key][0] is weights[0]:
            return on_weights
        on_copies = _OnCopies(self._chosen[key], *rest)
        on_copies.on_weights = on_weights
        return on_copies
