"""How a request's tokens are chosen. Where transformers has a rule, we use its class, in the order that it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from uqkernels.engine.transfers import to_device

# Each setting that rules out unlikely tokens, with its class and the test of whether a value turns it on.
_FILTERS = {
    "top_h": (transformers.TopHLogitsWarper, lambda x: x > 0),
    "top_k": (transformers.TopKLogitsWarper, lambda x: x > 0),
    "top_p": (transformers.TopPLogitsWarper, lambda x: x < 1),
    "min_p": (transformers.MinPLogitsWarper, lambda x: x > 0),
    "typical_p": (transformers.TypicalLogitsWarper, lambda x: x < 1),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, lambda x: 0 < x < 1),
    "eta_cutoff": (transformers.EtaLogitsWarper, lambda x: 0 < x < 1),
}
_STOCK_TOP_K = 50  # what `generate` takes for a checkpoint that samples and names none


def token_filters(settings: Mapping[str, float]) -> list[Any]:
    """The processors for `top_k` and its like. They take scores that the temperature has already divided."""
    return [
        kind(settings[name]) for name, (kind, is_on) in _FILTERS.items() if name in settings and is_on(settings[name])
    ]


def checkpoint_sampling(model: Any) -> dict[str, float]:
    """The `temperature`, `repetition_penalty` and filters that stock `generate` would use. Greedy search is 0."""
    own = model.generation_config
    given = {name: x for name in ("temperature", *_FILTERS) if (x := getattr(own, name, None)) is not None}
    # A greedy checkpoint's filters apply too, once a request sets a temperature.
    settings = {"temperature": 1.0, "top_k": _STOCK_TOP_K, **given} if own.do_sample else {**given, "temperature": 0.0}
    return {**settings, "repetition_penalty": own.repetition_penalty or 1.0}


@dataclass(frozen=True)
class Penalties:
    """`repetition` counts the prompt's tokens too, as in transformers. OpenAI's two count only the answer's."""

    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def apply(self, scores: Tensor, prompt: Tensor, answer: Sequence[int]) -> Tensor:
        """`scores` [V] for the token that follows `prompt` [P] and `answer`."""
        if self == Penalties():
            return scores
        said = to_device(answer, scores.device, torch.int64)
        if self.repetition != 1:
            seen = torch.cat([to_device(prompt, scores.device), said])
            scores = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition))(seen[None], scores[None])[0]
        if self.frequency or self.presence:
            counts = torch.zeros_like(scores).index_add_(0, said, scores.new_ones(len(said)))
            scores = scores - self.frequency * counts - self.presence * counts.sign()
        if self.bias:
            tokens, added = (
                to_device([*self.bias], scores.device),
                to_device([*self.bias.values()], scores.device, scores.dtype),
            )
            scores = scores.index_add(0, tokens, added)
        return scores
