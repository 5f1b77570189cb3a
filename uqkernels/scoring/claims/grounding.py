"""What a claim's own rows show of the image: how much they attend to it, what they resemble, and where they look."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engine.segments import PassOptions

SIGNALS = ("attention", "lens", "lens_contrast")
_TINY = 1e-6


class HeatWeights(NamedTuple):
    """How much each head of each attention layer, and the lens, tell of where an object is. Fitted to one model."""

    heads: Sequence[Sequence[float]]
    lens: float


def _standardised(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, correction=0, keepdim=True).clamp(min=_TINY)


def _as_shares(heat: Tensor) -> Tensor:
    """Each token's share of the heat that is above the median."""
    heat = (heat - heat.median(1, keepdim=True).values).clamp(min=0)
    return heat / heat.sum(1, keepdim=True).clamp(min=_TINY)


def cosines(states: Tensor, image_states: Tensor) -> Tensor:
    """[claims, n], between the claims' states [claims, hidden] and the image tokens' [n, hidden]."""
    return F.normalize(states.float(), dim=-1) @ F.normalize(image_states.float(), dim=-1).T


def heat_features(mass: Tensor, similar: Tensor) -> Tensor:
    """[claims, layers * heads + 1, n]: what `HeatWeights` multiply. The root keeps one sharp head from deciding."""
    return torch.cat([mass.flatten(1, 2).sqrt(), _standardised(similar)[:, None]], dim=1)


@dataclass(frozen=True)
class Grounding:
    """Attention counts from a third to five sixths of the way through the decoder, and states half way through.

    `lens` is False for an engine that does not keep the image tokens' states. Attention is then the only signal.
    """

    attention_layers: tuple[int, ...]
    depth: int
    heads: int
    fitted: HeatWeights | None = None
    lens: bool = True

    @property
    def _middle(self) -> tuple[int, ...]:
        middle = tuple(layer for layer in self.attention_layers if self.depth // 3 <= layer < 5 * self.depth / 6)
        return middle or self.attention_layers

    @property
    def state_layer(self) -> int | None:
        return max(self.depth // 2, 1) if self.lens else None

    @property
    def options(self) -> PassOptions:
        """Heads are kept apart only where there are weights for them, since that takes far more memory."""
        by_head, states = self.fitted is not None, () if self.state_layer is None else (self.state_layer,)
        return PassOptions(self.attention_layers if by_head else self._middle, by_head, states)

    def _attention(self, summed: Tensor) -> Tensor:
        return (summed.sum(1) / (len(self._middle) * self.heads)).clamp(min=_TINY).log()

    def measure_attention(self, mass: Tensor) -> tuple[Tensor, Tensor]:
        """`measure` without the lens: only the first of the `SIGNALS`."""
        return self._attention(mass)[:, None], _as_shares(mass.sqrt())

    def measure(self, mass: Tensor, states: Tensor, image_states: Tensor) -> tuple[Tensor, Tensor]:
        """The `SIGNALS` [claims, 3], and heat maps [claims, n] that sum to one, or are zero if no token stands out.

        `mass` is one row's attention to the n image tokens for each claim, as `options` give it.
        """
        similar = cosines(states, image_states)
        if self.fitted is None:
            summed = mass
            heat = _standardised(summed.sqrt()) + _standardised(similar)
        else:
            summed = mass[:, [self.attention_layers.index(layer) for layer in self._middle]].sum((1, 2))
            weights = mass.new_tensor([*(weight for layer in self.fitted.heads for weight in layer), self.fitted.lens])
            heat = heat_features(mass, similar).mT @ weights
        best = similar.amax(1)
        return torch.stack([self._attention(summed), best, best - similar.median(1).values], dim=1), _as_shares(heat)
