"""Re-asking: a short answer is more likely wrong if the model would not give it again to the question in other words.

It is the idea of VL-Uncertainty (https://arxiv.org/abs/2411.11919) with no sampling. The model's own answer is forced
after each wording, as a branch from the cached image.
"""

from dataclasses import dataclass

from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.needs import Needs
from uqkernels.scoring.reasking import reask_scores


@dataclass(frozen=True)
class Reask:
    """An answer of more than a few words gets no score."""

    name = "reask"
    needs = Needs(trace=True)

    def __call__(self, batch: Batch) -> list[float | None]:
        return batch.shared("reask", lambda: reask_scores(batch.trace, batch.anatomy, batch.loaded.processor))
