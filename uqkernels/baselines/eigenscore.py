"""EigenScore: samples several answers, and measures how far apart their hidden states lie.

Chen et al. (2024), https://arxiv.org/abs/2402.03744
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels.baselines.samples import SamplingMethod
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


def eigenscore(states: Tensor, ridge: float = 1e-3) -> Tensor:
    """[B]: the mean log eigenvalue of the K x K covariance of `states` [B, K, hidden], with `ridge` on its diagonal."""
    centred = (states := states.cpu().double()) - states.mean(-1, keepdim=True)
    covariance = centred @ centred.mT / (states.shape[-1] - 1)
    return (torch.linalg.eigvalsh(covariance).clamp(min=0) + ridge).log().mean(-1)


@dataclass(frozen=True, kw_only=True)
class EigenScore(SamplingMethod):
    """A sample's state is the middle layer's, at the position that predicted its last token."""

    name = "eigenscore"
    needs = Needs(model=True)
    samples: int = 10
    temperature: float = 0.5
    top_k: int = 10
    top_p: float = 0.99

    def __call__(self, batch: Batch) -> list[float]:
        states = self.shared_samples(batch, self.samples).states
        assert states is not None
        return eigenscore(states).tolist()
