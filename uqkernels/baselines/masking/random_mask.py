"""VAUQ with a random core: as many image tokens as the real core has, drawn from the question's seed.

Section 5.3 of Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

from dataclasses import dataclass

import torch

from uqkernels import ops
from uqkernels.baselines.masking import vauq_with_hidden
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


@dataclass(frozen=True)
class RandomMask:
    name = "vauq_random"
    needs = Needs(trace=True)

    def __call__(self, batch: Batch) -> list[float]:
        assert batch.config.mask_ratio is not None
        is_image = batch.trace.prompt.is_image
        noise = torch.zeros(is_image.shape)
        for row, own, question in zip(noise, is_image.cpu(), batch.questions, strict=True):
            row[own] = torch.rand(int(own.sum()), generator=torch.Generator().manual_seed(question.seed))
        return vauq_with_hidden(batch, ops.topk_mask(noise.to(is_image.device), is_image, batch.config.mask_ratio))
