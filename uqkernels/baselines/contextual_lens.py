"""Contextual Lens: an answer whose hidden state resembles no image token's is more likely wrong.

Phukan et al. (2025), https://arxiv.org/abs/2411.19187
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


def contextual_lens(answer: Tensor, prompt: Tensor, is_image: Tensor) -> Tensor:
    """[B]: minus the best cosine between `answer` [B, hidden] and an image token's state in `prompt` [B, P, hidden]."""
    cosines = F.cosine_similarity(answer[:, None], prompt.float(), dim=-1)
    return -cosines.where(is_image, -torch.inf).amax(1)


@dataclass(frozen=True)
class ContextualLens:
    """Both states are taken half way through the decoder."""

    name = "contextual_lens"
    needs = Needs(hidden_states=True)

    def __call__(self, batch: Batch) -> list[float]:
        trace, states = batch.trace, batch.sums().states
        assert states is not None and trace.prompt_states is not None
        answer = states[:, trace.spec.prompt_layer]  # a sum has the same direction as the mean
        return contextual_lens(answer, trace.prompt_states, trace.prompt.is_image).tolist()
