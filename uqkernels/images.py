"""Photos, read as a viewer shows them."""

import os
import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from uqkernels.errors import InputError

MAX_PIXELS = 80_000_000


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with any transparency laid over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: str | os.PathLike[str] | IO[bytes], name: str | None = None) -> Image.Image:
    """Open a path or a binary file. `name` is what an error calls it, the path by default."""
    name = name or str(source)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(source)
        with image:
            if image.width * image.height <= MAX_PIXELS:
                return as_shown(image)
    except FileNotFoundError:
        raise InputError(f"there is no image at {name}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a format that Pillow reads") from None
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read the image {name}: {error}") from None
    raise InputError(f"the image {name} has more than {MAX_PIXELS:,} pixels")
