"""Summed Visual Attention Ratio: an answer that pays little attention to the image is more likely wrong.

Jiang et al. (2025), https://arxiv.org/abs/2411.16724
"""

from dataclasses import dataclass

from torch import Tensor

from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


def svar_layers(depth: int) -> range:
    """The paper's layers, 5 to 18 of 32, both included. A model too shallow for that gets the same share."""
    return range(5, 19) if depth >= 19 else range(5 * depth // 32, -(-19 * depth // 32))


def svar(attention: Tensor, is_image: Tensor, lengths: Tensor) -> Tensor:
    """[B]: minus the attention that an answer's average token pays to the image. `attention` is `Batch.attention`'s."""
    return -(attention * is_image).sum(1) / lengths


@dataclass(frozen=True)
class SVAR:
    name = "svar"
    needs = Needs(attention=svar_layers)

    def __call__(self, batch: Batch) -> list[float]:
        attention = batch.attention(svar_layers(batch.anatomy.depth))
        return svar(attention, batch.trace.prompt.is_image, batch.lengths).tolist()
