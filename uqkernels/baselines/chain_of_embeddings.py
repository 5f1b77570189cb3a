"""Chain-of-Embeddings: scores the path that an answer's mean hidden state takes from layer to layer.

Wang et al. (2025), https://arxiv.org/abs/2410.13640
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from uqkernels.baselines.batch import Batch
from uqkernels.baselines.method import Needs


def chain_of_embeddings(states: Tensor) -> Tensor:
    """[B]: the mean angle minus the mean distance between neighbouring layers of `states` [B, depth + 1, hidden]."""
    before, after = states[:, :-1], states[:, 1:]
    angle = F.cosine_similarity(before, after, dim=-1).clamp(-1, 1).acos()
    return -((after - before).norm(dim=-1) - angle).mean(1)


@dataclass(frozen=True)
class ChainOfEmbeddings:
    name = "chain_of_embeddings"
    needs = Needs(hidden_states=True)

    def __call__(self, batch: Batch) -> list[float]:
        states = batch.sums().states
        assert states is not None
        return chain_of_embeddings(states / batch.lengths[:, None, None]).tolist()
