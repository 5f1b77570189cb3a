"""VAUQ with the evidence that a data set marks painted black. A question with no boxes gets no score.

Section 5.3 of Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from uqkernels.baselines.masking import vauq_with_images
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs
from uqkernels.scoring.batches.question import Box


def blank_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """A copy in which every pixel that a box touches is black."""
    image = image.copy()
    for box in boxes:
        x0, y0, x1, y1 = (round(share * side, 6) for share, side in zip(box, image.size * 2, strict=True))
        image.paste("black", (math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))
    return image


@dataclass(frozen=True)
class BlankBoxes:
    name = "vauq_boxes"
    needs = Needs(trace=True, model=True)

    def __call__(self, batch: Batch) -> list[float | None]:
        boxed = {row: question for row, question in enumerate(batch.questions) if question.boxes}
        painted = {row: [blank_boxes(q.images[0], q.boxes), *q.images[1:]] for row, q in boxed.items()}
        return vauq_with_images(batch, painted)
