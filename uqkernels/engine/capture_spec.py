"""What to record while a model answers, and the sums that are recorded."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.engine.segments import PassOptions, Reading


@dataclass(frozen=True)
class CaptureSpec:
    """What to record beside each token's entropy and log-probability.

    Attributes:
        layers: the layers whose attention to the prompt is summed, as [B, N].
        detail: keep that sum apart by layer and head, as [B, layers, H, N], and sum every layer's states too.
        prompt_layer: keep the prompt's hidden states after this many layers.
    """

    layers: tuple[int, ...]
    detail: bool = False
    prompt_layer: int | None = None

    def mass_shape(self, heads: int, batch: int, keys: int) -> tuple[int, ...]:
        if self.detail:
            return (batch, len(self.layers), heads, keys)
        return (batch, keys)

    def slots(self, mass: Tensor, layer: int, first: int, count: int) -> Tensor:
        """Where one layer adds its `count` keys, the first of which is column `first`."""
        own = mass[:, self.layers.index(layer)] if self.detail else mass
        return own[..., first : first + count]

    def pass_options(self, depth: int) -> PassOptions:
        """The options under which a side pass records what this spec asks for."""
        return PassOptions(self.layers, self.detail, tuple(range(depth + 1)) if self.detail else ())


class AnswerTotals(NamedTuple):
    """Attention and hidden states, summed over the rows of each of B answers."""

    mass: Tensor  # `CaptureSpec.mass_shape` over the prompt's P columns
    states: Tensor | None = None  # float32 [B, depth + 1, hidden]: the embeddings, then each layer's output

    @classmethod
    def of(cls, readings: list[Reading], line: int, rows: slice, prompt_length: int) -> "AnswerTotals":
        """Stack entry `line` of each reading's mass, and sum its states over `rows`."""
        mass = torch.stack([reading.mass[line, ..., :prompt_length] for reading in readings])
        if readings[0].states.numel() == 0:
            return cls(mass)
        return cls(mass, torch.stack([reading.states[rows].float().sum(0) for reading in readings]))

    def select(self, rows: Tensor | slice) -> "AnswerTotals":
        return AnswerTotals(self.mass[rows], None if self.states is None else self.states[rows])

    def plus(self, other: "AnswerTotals", where: Tensor) -> "AnswerTotals":
        """Add `other` for the answers `where` [B]. For the others it may hold anything, NaN too."""

        def add(a: Tensor, b: Tensor) -> Tensor:
            return torch.where(where.view(-1, *[1] * (b.dim() - 1)), a + b, a)

        if other.states is None:
            return AnswerTotals(add(self.mass, other.mass), self.states)
        states = torch.zeros_like(other.states) if self.states is None else self.states
        return AnswerTotals(add(self.mass, other.mass), add(states, other.states))
