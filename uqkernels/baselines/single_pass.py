"""Methods that read only what the model showed while answering (the paper's equations 7 to 11).

Each formula is a function of tensors, and the class beside it feeds it from a batch.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.baselines.batch import Batch, token_mean


def perplexity(logprob: Tensor, lengths: Tensor) -> Tensor:
    """[B, T] to [B]."""
    return token_mean(-logprob, lengths).exp()


@dataclass(frozen=True)
class Perplexity:
    name = "perplexity"

    def __call__(self, batch: Batch) -> list[float]:
        return perplexity(batch.trace.logprob, batch.trace.lengths).tolist()


def svar(mass: Tensor, is_image: Tensor, lengths: Tensor) -> Tensor:
    """Minus the image's share of attention: mean over heads and tokens, sum over layers. `mass` is [B, L, H, P]."""
    return -(mass.mean(2).sum(1) * is_image).sum(1) / lengths


def svar_layers(depth: int) -> range:
    """The paper's 5 to 18, both included. In a model too shallow for that, the same share of its 32."""
    return range(5, 19) if depth >= 19 else range(5 * depth // 32, -(-19 * depth // 32))


@dataclass(frozen=True)
class SVAR:
    name = "svar"

    def __call__(self, batch: Batch) -> list[float]:
        trace = batch.trace
        layers = svar_layers(trace.anatomy.depth)
        chosen = [index for index, layer in enumerate(trace.spec.layers) if layer in layers]
        return svar(batch.sums().mass[:, chosen], trace.prompt.is_image, trace.lengths).tolist()


def contextual_lens(answer: Tensor, prompt: Tensor, is_image: Tensor) -> Tensor:
    """Minus the best cosine between `answer` [B, hidden] and an image token's row of `prompt` [B, P, hidden]."""
    cosines = F.cosine_similarity(answer[:, None], prompt.float(), dim=-1)
    return -cosines.where(is_image, -torch.inf).amax(1)


@dataclass(frozen=True)
class ContextualLens:
    """Both sides are taken half way through the decoder."""

    name = "contextual_lens"

    def __call__(self, batch: Batch) -> list[float]:
        trace, states = batch.trace, batch.sums().states
        assert states is not None and trace.prompt_states is not None
        answer = states[:, trace.spec.prompt_layer]  # a sum has the mean's direction
        return contextual_lens(answer, trace.prompt_states, trace.prompt.is_image).tolist()


def chain_of_embeddings(states: Tensor) -> Tensor:
    """Minus the mean, over neighbours in `states` [B, depth + 1, hidden], of their distance less their angle."""
    before, after = states[:, :-1], states[:, 1:]
    angle = F.cosine_similarity(before, after, dim=-1).clamp(-1, 1).acos()
    return -((after - before).norm(dim=-1) - angle).mean(1)


@dataclass(frozen=True)
class ChainOfEmbeddings:
    name = "chain_of_embeddings"

    def __call__(self, batch: Batch) -> list[float]:
        states = batch.sums().states
        assert states is not None
        return chain_of_embeddings(states / batch.trace.lengths[:, None, None]).tolist()
