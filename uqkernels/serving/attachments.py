"""The images in a request's files, within the server's limits on their number and their pixels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from uqkernels.files import images
from uqkernels.serving.protocol import ApiError
from uqkernels.serving.settings import Limits

_MOST_SHRINKING = 8  # times `max_pixels`: what a request may have before it is scaled down


class Attached(NamedTuple):
    """The `pages` of each file, whether any were `scaled` down, and `notes` for the client on what was done."""

    pages: list[list[Image.Image]]
    scaled: bool
    notes: list[str]


def _largest_area(areas: Sequence[int], room: int) -> int:
    """The area to which the large pages must shrink for all to fit. The small ones stay as they are."""
    for index, area in enumerate(sorted(areas)):
        if area > (share := room // (len(areas) - index)):
            return max(share, 1)
        room -= area
    return max(areas)


def _each(read: Any, files: Sequence[bytes], limits: Limits, room: int, **options: Any) -> list[Any]:
    """`read_pages` or `measure_pages` of each file, with what the files before it have left of the limits."""
    found: list[Any] = []
    frames = min(max(limits.max_images // max(len(files), 1), 2), images.FRAMES)
    for number, file in enumerate(files, 1):
        most = limits.max_images - sum(map(len, found)) - (len(files) - number)  # each later file has a page
        own = read(file, f"image {number}", room, images.COMMON_FORMATS, max_pages=most, frames=frames, **options)
        room -= sum(map(math.prod, own.values() if isinstance(own, dict) else (page.size for page in own)))
        found.append(own)
    return found


def read_attachments(files: Sequence[bytes], limits: Limits) -> Attached:
    notes, room = [], _MOST_SHRINKING * limits.max_pixels
    try:
        try:
            pages = _each(images.read_pages, files, limits, limits.max_pixels)
        except images.TooManyPixels:
            areas = [
                math.prod(size) for own in _each(images.measure_pages, files, limits, room) for size in own.values()
            ]
            area = _largest_area(areas, limits.max_pixels)
            pages = _each(images.read_pages, files, limits, room, page_pixels=area)
            notes.append(f"each image was scaled down to at most {area:,} pixels, to fit {limits.max_pixels:,} in all")
    except (images.TooManyPixels, images.TooManyPages) as error:
        code = "too_many_pages" if isinstance(error, images.TooManyPages) else "too_many_pixels"
        raise ApiError(400, str(error), "messages", code) from None
    scaled = bool(notes)
    for number, (file, own) in enumerate(zip(files, pages, strict=True), 1):
        if len(own) > 1 and images.moves(file):
            notes.append(f"the model saw {len(own)} evenly spaced frames of image {number}")
    return Attached(pages, scaled, notes)
