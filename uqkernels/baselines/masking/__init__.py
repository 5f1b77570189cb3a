"""VAUQ with something other than the core taken away: the ablations in section 5.3 of the VAUQ paper.

Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

from collections.abc import Mapping, Sequence

from PIL import Image
from torch import Tensor

from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.hf.observe import tracing
from uqkernels.scoring import formula
from uqkernels.scoring.batches.batch import Batch, token_mean


def vauq_with_hidden(batch: Batch, hidden: Tensor) -> list[float]:
    """VAUQ for each answer, with the prompt tokens `hidden` [B, P] in the place of the core."""
    masked = batch.masked_entropy(hidden, batch.config.replay == "exact")
    return formula.vauq(batch.mean(batch.trace.entropy), masked, batch.config.alpha).tolist()


def vauq_with_images(batch: Batch, images: Mapping[int, Sequence[Image.Image]]) -> list[float | None]:
    """VAUQ where the masked entropy comes from reading answer i after `images[i]`. The other answers get None."""
    if not images:
        return [None] * len(batch.questions)
    inputs = batch.inputs([batch.questions[row]._replace(images=own) for row, own in images.items()])
    prefill = tracing.record_prompts(batch.loaded.model, batch.anatomy, inputs, CaptureSpec(()))
    trace = tracing.read_answers(prefill, [batch.token_ids[row] for row in images])
    entropy, masked = batch.mean(batch.trace.entropy)[list(images)], token_mean(trace.entropy, trace.lengths)
    scores = dict(zip(images, formula.vauq(entropy, masked, batch.config.alpha).tolist(), strict=True))
    return [scores.get(row) for row in range(len(batch.questions))]
