"""Perplexity: how unlikely the model found its own tokens.

Ren et al. (2022), https://arxiv.org/abs/2209.15558
"""

from dataclasses import dataclass

from torch import Tensor

from uqkernels.scoring.batches.batch import Batch, token_mean
from uqkernels.scoring.batches.needs import Needs


def perplexity(logprob: Tensor, lengths: Tensor) -> Tensor:
    """[B], from the tokens' log-probabilities [B, T]."""
    return token_mean(-logprob, lengths).exp()


@dataclass(frozen=True)
class Perplexity:
    name = "perplexity"
    needs = Needs(token_stats=True)

    def __call__(self, batch: Batch) -> list[float]:
        return perplexity(batch.token_stats.logprob, batch.lengths).tolist()
