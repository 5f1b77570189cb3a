"""A prompt's photos as its processor saw them, and where their tokens lie."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.files.images import open_source, read_pages
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes

_Photo = Image.Image | str | os.PathLike[str] | bytes
Photos = _Photo | Sequence[_Photo]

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


def check_count(boxes: Sequence[Tensor], count: int) -> None:
    if (expected := sum(map(len, boxes))) != count:
        raise UnsupportedError(
            f"the prompt has {count} image tokens where these images should give {expected}: "
            "a heat map needs still images, prepared with the processor's own settings"
        )


def placed_tokens(loaded: LoadedModel, images: Sequence[Image.Image], count: int) -> list[np.ndarray]:
    """Each image's token boxes, [tokens, 4], once it is known that they add up to the prompt's `count`."""
    check_count(boxes := token_boxes(loaded, images), count)
    return [own.numpy() for own in boxes]
