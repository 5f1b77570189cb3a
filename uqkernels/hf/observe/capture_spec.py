"""What is summed over an answer's rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.hf.models.anatomy import Anatomy


@dataclass(frozen=True)
class CaptureSpec:
    """What to gather: the attention in `layers`, as one sum [B, N].

    With `detail` it is [B, len(layers), H, N], every layer's hidden state is summed too, and the prompt's
    states after `prompt_layer` layers are kept.
    """

    layers: tuple[int, ...]
    detail: bool = False
    prompt_layer: int | None = None

    def mass_shape(self, anatomy: Anatomy, batch: int, keys: int) -> tuple[int, ...]:
        if self.detail:
            return (batch, len(self.layers), anatomy.text_config.num_attention_heads, keys)
        return (batch, keys)

    def slots(self, mass: Tensor, layer: int, first: int, count: int) -> Tensor:
        """Where one layer adds its `count` keys, the first of which is column `first`."""
        own = mass[:, self.layers.index(layer)] if self.detail else mass
        return own[..., first : first + count]


class AnswerTotals(NamedTuple):
    mass: Tensor  # `CaptureSpec.mass_shape` over the prompt's P columns
    states: Tensor | None = None  # float32 [B, depth + 1, hidden]: the embeddings, then each layer's output

    def select(self, rows: Tensor) -> "AnswerTotals":
        return AnswerTotals(self.mass[rows], None if self.states is None else self.states[rows])

    def plus(self, other: "AnswerTotals", where: Tensor) -> "AnswerTotals":
        """Add `other` in the rows `where` [B]. The other rows may hold anything, NaN too."""

        def add(a: Tensor, b: Tensor) -> Tensor:
            return torch.where(where.view(-1, *[1] * (b.dim() - 1)), a + b, a)

        if other.states is None:
            return AnswerTotals(add(self.mass, other.mass), self.states)
        states = torch.zeros_like(other.states) if self.states is None else self.states
        return AnswerTotals(add(self.mass, other.mass), add(states, other.states))


def sum_states(hidden_states: tuple[Tensor, ...], where: Tensor) -> Tensor:
    """A decoder's `hidden_states`, summed over the rows `where` [B, Q]."""
    return torch.stack([torch.where(where[..., None], x.float(), 0.0).sum(1) for x in hidden_states], dim=1)
