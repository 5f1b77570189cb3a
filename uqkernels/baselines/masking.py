"""VAUQ with something other than the core taken away (the paper's section 5.3)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from uqkernels import ops
from uqkernels.baselines.batch import Batch, Box, token_mean
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.capture_spec import CaptureSpec


def _vauq(batch: Batch, masked: Tensor, rows: Sequence[int] | slice = slice(None)) -> list[float]:
    assert batch.config.alpha is not None
    entropy = batch.mean(batch.trace.entropy)[rows]
    return (entropy - batch.config.alpha * (masked - entropy)).tolist()


def _entropy_with(batch: Batch, images: dict[int, list[Image.Image]]) -> Tensor:
    """The mean entropy of some rows' answers, read after other images."""
    inputs = batch.loaded.prompts(list(images.values()), [batch.questions[row].text for row in images])
    recorder = tracing.record_prompts(batch.loaded.model, batch.trace.anatomy, inputs, CaptureSpec(()))
    trace = tracing.read_answers(recorder, [batch.token_ids[row] for row in images])
    return token_mean(trace.entropy, trace.lengths)


def blank_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    """A copy in which every pixel that a box touches is black."""
    image = image.copy()
    for box in boxes:
        x0, y0, x1, y1 = (round(share * side, 6) for share, side in zip(box, image.size * 2, strict=True))
        image.paste("black", (math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))
    return image


@dataclass(frozen=True)
class Knockout:
    """Every image token is hidden."""

    name = "vauq_knockout"

    def __call__(self, batch: Batch) -> list[float]:
        return _vauq(batch, batch.masked_entropy(batch.trace.prompt.is_image, batch.config.replay == "exact"))


@dataclass(frozen=True)
class RandomMask:
    """As many image tokens as the core has are hidden, drawn from the question's seed."""

    name = "vauq_random"

    def __call__(self, batch: Batch) -> list[float]:
        assert batch.config.mask_ratio is not None
        is_image = batch.trace.prompt.is_image
        noise = torch.zeros(is_image.shape)
        for row, own, question in zip(noise, is_image.cpu(), batch.questions, strict=True):
            row[own] = torch.rand(int(own.sum()), generator=torch.Generator().manual_seed(question.seed))
        hidden = ops.topk_mask(noise.to(is_image.device), is_image, batch.config.mask_ratio)
        return _vauq(batch, batch.masked_entropy(hidden, batch.config.replay == "exact"))


@dataclass(frozen=True)
class BlankImage:
    """Each image is replaced by a black one of its size."""

    name = "vauq_blank"

    def __call__(self, batch: Batch) -> list[float]:
        black = [[Image.new("RGB", image.size) for image in question.images] for question in batch.questions]
        return _vauq(batch, _entropy_with(batch, dict(enumerate(black))))


@dataclass(frozen=True)
class BlankBoxes:
    """The evidence is painted black. A question with no boxes gets no score."""

    name = "vauq_boxes"

    def __call__(self, batch: Batch) -> list[float | None]:
        boxed = {row: question for row, question in enumerate(batch.questions) if question.boxes}
        painted = {row: [blank_boxes(q.images[0], q.boxes), *q.images[1:]] for row, q in boxed.items()}
        values = _vauq(batch, _entropy_with(batch, painted), list(painted)) if painted else []
        scores = dict(zip(painted, values, strict=True))
        return [scores.get(row) for row in range(len(batch.questions))]
