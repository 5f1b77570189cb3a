"""Chain-of-Embeddings: scores the path that an answer's mean hidden state takes from layer to layer.

Wang et al. (2025), https://arxiv.org/abs/2410.13640
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


def _steps(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The distance and the angle between states, over their last dimension."""
    return (after - before).norm(dim=-1), F.cosine_similarity(before, after, dim=-1).clamp(-1, 1).acos()


def chain_of_embeddings(states: Tensor, relative: bool = True) -> Tensor:
    """[B]: the mean angle minus the mean distance between neighbouring layers of `states` [B, depth + 1, hidden].

    With `relative`, each is divided by the same measure between the first layer and the last, as in the authors'
    CoE-R. Without it the distances, which are far larger, drown the angles.
    """
    distance, angle = _steps(states[:, :-1], states[:, 1:])
    if relative:
        whole_distance, whole_angle = _steps(states[:, :1], states[:, -1:])
        distance, angle = distance / whole_distance, angle / whole_angle
    return (angle - distance).mean(1)


@dataclass(frozen=True)
class ChainOfEmbeddings:
    name = "chain_of_embeddings"
    needs = Needs(hidden_states=True)
    relative: bool = True

    def __call__(self, batch: Batch) -> list[float]:
        states = batch.sums().states
        assert states is not None
        return chain_of_embeddings(states / batch.lengths[:, None, None], self.relative).tolist()
