"""EigenScore: samples several answers, and measures how far apart their hidden states lie.

Chen et al. (2024), https://arxiv.org/abs/2402.03744
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels.baselines.batch import Batch
from uqkernels.baselines.method import Needs
from uqkernels.baselines.samples import SAMPLES, shared_samples


def eigenscore(states: Tensor, ridge: float = 1e-3) -> Tensor:
    """[B]: the mean log eigenvalue of the K x K covariance of `states` [B, K, hidden], with `ridge` on its diagonal."""
    centred = (states := states.cpu().double()) - states.mean(-1, keepdim=True)
    covariance = centred @ centred.mT / (states.shape[-1] - 1)
    return (torch.linalg.eigvalsh(covariance).clamp(min=0) + ridge).log().mean(-1)


@dataclass(frozen=True)
class EigenScore:
    """A sample's state is the middle layer's, at the position that predicted its last token."""

    name = "eigenscore"
    needs = Needs(model=True)
    samples: int = SAMPLES
    temperature: float = 1.0

    def __call__(self, batch: Batch) -> list[float]:
        states = shared_samples(batch, self.samples, self.temperature).states
        assert states is not None
        return eigenscore(states).tolist()
