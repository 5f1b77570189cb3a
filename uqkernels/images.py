"""Photos, read as a viewer shows them."""

import math
import os
from typing import IO

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from uqkernels.errors import InputError

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200  # a processor that scales the short side up would make a thin strip enormous


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with any transparency laid over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(
    source: str | os.PathLike[str] | IO[bytes],
    name: str | None = None,
    max_pixels: int = MAX_PIXELS,
    formats: tuple[str, ...] | None = None,
) -> Image.Image:
    """Open a path or a binary file. `name` is what an error calls it, the path by default."""
    name = name or str(source)
    try:
        with Image.open(source, formats=formats) as image:
            size = image.size
            if math.prod(size) <= max_pixels and max(size) <= MAX_ASPECT * min(size):
                return as_shown(image)
    except FileNotFoundError:
        raise InputError(f"there is no image at {name}") from None
    except UnidentifiedImageError:
        kinds = ", ".join(formats) if formats else "a format that Pillow reads"
        raise InputError(f"{name} is not an image in {kinds}") from None
    except Image.DecompressionBombError:
        size = (max_pixels, max_pixels)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read {name}: {error}") from None
    if math.prod(size) <= max_pixels:
        raise InputError(f"{name} is {size[0]} x {size[1]}: one side may be at most {MAX_ASPECT} times the other")
    raise InputError(f"{name} has more than the {max_pixels:,} pixels that there is room for")


def drawn_shapes() -> Image.Image:
    """A picture for checks and warm-ups that were given none."""
    picture = Image.linear_gradient("L").resize((448, 336)).convert("RGB")
    ImageDraw.Draw(picture).ellipse((40, 60, 200, 220), fill="red")
    ImageDraw.Draw(picture).rectangle((260, 150, 400, 290), fill="blue")
    return picture
