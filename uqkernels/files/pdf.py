"""Measures and draws the pages of a PDF with pypdfium2, in a process of its own.

A small PDF can unpack to gigabytes or take minutes to draw, and PDFium can be neither limited nor interrupted, nor
used from two threads. So this file runs itself as a script, with a cap on memory and processor time. That is why it
imports nothing from the package.
"""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

DOTS_PER_INCH = 200
MAX_PAGE_PIXELS = 8_000_000  # a page larger than A3 is drawn at fewer dots per inch
MAX_MEMORY = 1 << 30
SECONDS, SECONDS_PER_PAGE = 5, 2  # of processor time
_WALL_SECONDS = 120
_POINTS_PER_INCH = 72


class PdfError(Exception):
    """Why the file cannot be read."""


def _in_child(data: bytes, *request: Any) -> bytes:
    command = [sys.executable, "-P", __file__, json.dumps(request)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_WALL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise PdfError(f"it was not drawn within {_WALL_SECONDS} seconds") from None
    if done.returncode == 1:
        raise PdfError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    if done.returncode:
        raise PdfError(
            f"it needs more than the limit of {MAX_MEMORY >> 20} MB unpacked, or of {SECONDS} seconds "
            f"and {SECONDS_PER_PAGE} more for each page"
        )
    return done.stdout


def page_sizes(data: bytes, most: int) -> list[tuple[int, int]]:
    """The width and height in pixels at which each of the first `most` pages will be drawn. No page is parsed."""
    return [(width, height) for width, height in json.loads(_in_child(data, "measure", most))]


def draw(data: bytes, indices: Sequence[int], max_image_pixels: int) -> bytes:
    """The RGB pixels of these pages, one after another. A page that holds a larger picture than allowed is refused."""
    return _in_child(data, "draw", max_image_pixels, *indices)


def _scale(width: float, height: float) -> float:
    return min(DOTS_PER_INCH / _POINTS_PER_INCH, math.sqrt(MAX_PAGE_PIXELS / max(width * height, 1)))


def _size(document: Any, index: int) -> list[int]:
    points = document.get_page_size(index)
    return [math.ceil(side * _scale(*points)) for side in points]


def _rows(document: Any, index: int, max_image_pixels: int) -> Iterator[memoryview]:
    import pypdfium2.raw

    page = document[index]
    # PDFium would silently leave out a picture that it has no memory for.
    for picture in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        if math.prod(picture.get_px_size()) > max_image_pixels:
            raise PdfError(f"page {index + 1} holds a picture of more than {max_image_pixels:,} pixels")
    scale = _scale(*document.get_page_size(index))
    bitmap = page.render(scale, rev_byteorder=True, force_bitmap_format=pypdfium2.raw.FPDFBitmap_BGR)
    if [bitmap.width, bitmap.height] != _size(document, index):
        raise PdfError(f"page {index + 1} has no definite size")
    pixels = memoryview(bitmap.buffer).cast("B")
    yield from (pixels[row * bitmap.stride :][: 3 * bitmap.width] for row in range(bitmap.height))
    page.close()


def _main(action: str, limit: int, *indices: int) -> None:
    import pypdfium2

    data = sys.stdin.buffer.read()
    if sys.platform == "linux":
        import resource

        seconds = SECONDS + SECONDS_PER_PAGE * len(indices)
        for kind, most in {"AS": MAX_MEMORY + len(data), "CPU": seconds, "CORE": 0}.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))
    try:
        document = pypdfium2.PdfDocument(data)
        if action == "measure":
            print(json.dumps([_size(document, index) for index in range(min(len(document), limit))]))
            return
        document.init_forms()  # without this, the fields of a filled-in form are blank
        for index in indices:
            sys.stdout.buffer.writelines(_rows(document, index, limit))
    except (pypdfium2.PdfiumError, PdfError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
