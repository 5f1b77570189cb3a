"""VAUQ with every image token hidden, and not only the core.

Section 5.3 of Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

from dataclasses import dataclass

from uqkernels.baselines.masking import vauq_with_hidden
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


@dataclass(frozen=True)
class Knockout:
    name = "vauq_knockout"
    needs = Needs(trace=True)

    def __call__(self, batch: Batch) -> list[float]:
        return vauq_with_hidden(batch, batch.trace.prompt.is_image)
