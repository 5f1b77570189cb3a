"""Pictures of where the model looked: for a whole answer with its core, or for one claim with its box."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from uqkernels.claims.claim import Claim
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.images import open_source, read_pages
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.parts import Part
from uqkernels.view import attention_sheet
from uqkernels.view.attention_sheet import GAP, SIDE, darkened
from uqkernels.view.spotlight import spotlights

_Photo = Image.Image | str | os.PathLike[str] | bytes
Photos = _Photo | Sequence[_Photo]

_LARGEST_SIDE = 1280  # for one claim, whose box may be round small print
_BOX_COLOUR = "#ffc933"
_LOADED = ("JPEG", "PNG", "WEBP")  # by a processor that is given a path


def _is_turned(source: str | os.PathLike[str]) -> bool:
    """Whether this is a photo that a processor can load, with an EXIF rotation."""
    with contextlib.suppress(OSError), open_source(source) as file, Image.open(file, formats=_LOADED) as image:
        return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    return False


def _fetched(processor: Any, path: str | os.PathLike[str]) -> Image.Image:
    image = processor.image_processor.fetch_images(os.fspath(path))
    return (to_pil_image(image) if isinstance(image, Tensor) else image).convert("RGB")


def as_the_processor_saw(processor: Any, images: Photos) -> list[Image.Image]:
    """A map belongs on the pixels that the model saw. A file gives the pages that `ask` shows to the model.

    The processor itself loads a photo that has an EXIF rotation: transformers 5.27 then turns it upright, and 5.17
    does not. Neither turns a Pillow image.
    """
    photos = []
    for image in images if isinstance(images, Sequence) and not isinstance(images, str | bytes) else [images]:
        if isinstance(image, str | os.PathLike | bytes):
            pages = read_pages(image)
            photos += pages if isinstance(image, bytes) or not _is_turned(image) else [_fetched(processor, image)]
            continue
        if not isinstance(image, Image.Image):
            raise InputError(f"an image must be a Pillow image or a path, not {type(image).__name__}")
        photos.append(image.convert("RGB"))
        if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
            warnings.warn(
                "this Pillow image has an EXIF rotation, which a processor ignores, so it is drawn unrotated. "
                "If the processor was given the file's path, which it may rotate, pass the path here too",
                stacklevel=3,
            )
    return photos


def _check_count(boxes: Sequence[Tensor], count: int) -> None:
    if (expected := sum(map(len, boxes))) != count:
        raise UnsupportedError(
            f"the prompt has {count} image tokens where these images should give {expected}: "
            "a heat map needs still images, prepared with the processor's own settings"
        )


def placed_tokens(loaded: LoadedModel, images: Sequence[Image.Image], count: int) -> list[np.ndarray]:
    """Each image's token boxes, [tokens, 4], once it is known that they add up to the prompt's `count`."""
    _check_count(boxes := token_boxes(loaded, images), count)
    return [own.numpy() for own in boxes]


def draw(
    images: Sequence[Image.Image], boxes: Sequence[Tensor], attention: Sequence[float], in_core: Sequence[bool]
) -> Image.Image:
    """A row for each image: its attention on the left, and on the right its core lit up and the rest dark."""
    _check_count(boxes, len(attention))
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
