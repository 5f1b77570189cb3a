"""VAUQ with each image replaced by a black one of the same size.

Section 5.3 of Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

from dataclasses import dataclass

from PIL import Image

from uqkernels.baselines.masking import vauq_with_images
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs


@dataclass(frozen=True)
class BlankImage:
    name = "vauq_blank"
    needs = Needs(trace=True, model=True)

    def __call__(self, batch: Batch) -> list[float | None]:
        black = [[Image.new("RGB", image.size) for image in question.images] for question in batch.questions]
        return vauq_with_images(batch, dict(enumerate(black)))
