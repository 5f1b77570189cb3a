"""Pictures of where the model looked: for a whole answer with its core, or for one claim with its box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.photos import Photos, as_the_processor_saw, check_count, placed_tokens
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.parts import Part
from uqkernels.view import attention_sheet
from uqkernels.view.attention_sheet import GAP, SIDE, darkened
from uqkernels.view.spotlight import spotlights

_LARGEST_SIDE = 1280  # for one claim, whose box may be round small print
_BOX_COLOUR = "#ffc933"


def draw(
    images: Sequence[Image.Image], boxes: Sequence[Tensor], attention: Sequence[float], in_core: Sequence[bool]
) -> Image.Image:
    """A row for each image: its attention on the left, and on the right its core lit up and the rest dark."""
    check_count(boxes, len(attention))
    photos, arrays = attention_sheet.fitted(images), [own.numpy() for own in boxes]
    maps = attention_sheet.attention_maps([photo.size for photo in photos], arrays, attention, in_core)
    return attention_sheet.sheet(photos, maps)


def draw_answer(loaded: LoadedModel, images: Sequence[Image.Image], answer: Answer) -> Image.Image:
    if not answer.image_attention:
        raise InputError("this answer has no heat map, because its prompt has no image")
    # The core is the tokens with most attention, ties going to the earlier one.
    rank = np.argsort(np.argsort(-np.asarray(answer.image_attention), kind="stable"))
    return draw(images, token_boxes(loaded, images), answer.image_attention, (rank < len(answer.core)).tolist())


def draw_claim(loaded: LoadedModel, images: Sequence[Image.Image], claim: Claim | Part) -> Image.Image:
    """The photos, one under another, dark except where `claim` looks, with the box that it points to."""
    if isinstance(claim, Part) and not claim.image_attention:
        raise InputError(
            f"the part {claim.text[:60]!r} has no heat map, because it overlaps no claim about an image: "
            "make the answer with processor= and claims=True, and see its claims"
        )
    if not claim.image_attention:
        raise InputError(f"the claim {claim.text[:60]!r} has no heat map, because its prompt has no image")
    boxes, photos = placed_tokens(loaded, images, len(claim.image_attention)), []
    for image, (shade, box) in zip(images, spotlights(boxes, claim.image_attention), strict=True):
        side = min(max(*image.size, SIDE), _LARGEST_SIDE)
        photos.append(photo := darkened(ImageOps.contain(image, (side, side)), shade))
        if box is not None:
            corners = [share * (length - 1) for share, length in zip(box, photo.size * 2, strict=True)]
            ImageDraw.Draw(photo).rectangle(corners, outline=_BOX_COLOUR, width=side // 170)
    sheet = Image.new("RGB", (max(p.width for p in photos), sum(p.height + GAP for p in photos) - GAP), "white")
    y = 0
    for photo in photos:
        sheet.paste(photo, (0, y))
        y += photo.height + GAP
    return sheet


def heatmap(model: Any, processor: Any, images: Photos, answer: Answer | Claim | Part) -> Image.Image:
    """Draw where the model looked, over the images of its prompt.

    Args:
        images: what the processor was given: Pillow images or paths. They must have gone through it with the settings
            that it holds, none given per call. As in the processor, only a path is turned upright by its EXIF tag.
        answer: an `Answer`, for its attention and its core side by side. Or one of its claims or fields, or a `Part`
            that overlaps some, for the photo lit up where those words look, with the box that they point to.
    """
    if not isinstance(answer, Answer | Claim | Part):
        raise InputError(f"heatmap() takes one Answer, Claim or Part, not {type(answer).__name__}")
    loaded, photos = LoadedModel(model, processor, "native"), as_the_processor_saw(processor, images)
    return draw_answer(loaded, photos, answer) if isinstance(answer, Answer) else draw_claim(loaded, photos, answer)
