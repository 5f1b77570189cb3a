"""The one reader of photos and documents. It gives each page as a viewer shows it: upright, in 8-bit RGB.

    read_pages("scan.pdf", pages=parse_pages("1,3-5"))      # a list of images
    read_image("photo.heic")                                # where there is room for only one
    measure_pages(data, "image 1")                          # {1: (640, 480)}, from the headers alone

PDF and TIFF files have pages. Those of a video or an animation are a few evenly spaced frames. Any other file has one.
Every fault in a file is an InputError, and the limits are checked before any pixel is decoded.
"""

import contextlib
import hashlib
import importlib.util
import io
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageDraw, UnidentifiedImageError

from uqkernels.errors import InputError
from uqkernels.files import confined

MAX_PAGES = 16  # read from one file at a time
LAST_PAGE = 2000  # the highest page that can be chosen
MAX_PIXELS = 80_000_000  # of one page
MAX_TOTAL_PIXELS = 160_000_000  # of all the pages that are read from one file
MAX_FILE_BYTES = 256 << 20  # of a PDF or a video
FRAMES = 8  # taken from a video or an animation
MAX_ANIMATION_PIXELS = 2_000_000_000  # of all its frames, since each is drawn over the one before
MAX_ASPECT = 200  # a processor that scales the short side up would make a thin strip enormous
# Those that are safe on a stranger's bytes. Some of Pillow's other readers run outside programs.
COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF", "PDF", "MP4", "WEBM", "AVI")
COMMON_SUFFIXES = (
    ".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", ".pdf",
    ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi",
)  # fmt: skip

Source = str | os.PathLike[str] | bytes | IO[bytes]
Pages = Sequence[range]  # counted from 1. A range may run past the last page, but must not start there
Size = tuple[int, int]

_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the further pictures of a JPEG or a HEIC file are not frames
# How each kind of video starts, and FFmpeg's name for it. A HEIC or AVIF photo starts as MP4 does, with another brand.
_VIDEOS = {
    "MP4": (rb"....(ftyp(?!he[ivm]|m[is]f1|avi[fs])|moov|mdat|wide)", "mp4"),
    "WEBM": (rb"\x1aE\xdf\xa3", "matroska"),
    "AVI": (rb"RIFF....AVI ", "avi"),
}
_SECONDS, _SECONDS_PER_PAGE, _SECONDS_PER_FRAME = 5, 2, 10  # of processor time
_FULL_SCALES = (1, 255, 1023, 4095, 65535)
_OVERSHOOT = 0.25  # of full scale: resampling leaves floats a little outside their range
_ALL_BUT_BLACK = 1 / 16  # of full scale
_TIFF_THUMBNAIL_OR_MASK = 0b101
_TIFF_WHITE_IS_ZERO = 0
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TooManyPages(InputError):
    pass


class TooManyPixels(InputError):
    pass


def parse_pages(text: str) -> tuple[range, ...]:
    """Read a choice of pages such as "2", "1,3-5" or "4-", which means from the fourth page on."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", part.replace(" ", ""))
        first, last = (int(found[1]), int(found[3] or (sys.maxsize - 1 if found[2] else found[1]))) if found else (0, 0)
        if not 1 <= first <= min(last, LAST_PAGE):
            raise InputError(f"{text!r} is not a choice of pages from 1 to {LAST_PAGE}, such as 2, 1,3-5 or 4-")
        ranges.append(range(first, last + 1))
    return tuple(ranges)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Grey of 16 or 32 bits, which Pillow's own conversion would clip at 255.

    Such a file does not say which value is white. We take the smallest usual scale that holds its values, and failing
    that, stretch them from their lowest to their highest.
    """
    values = np.asarray(image)
    known = values[np.isfinite(values)] if image.mode == "F" else values
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    slack = _OVERSHOOT if image.mode == "F" else 0
    white = next((x for x in _FULL_SCALES if -slack * high <= low and high <= x * (1 + slack)), None)
    if image.mode == "F" and white is not None and high < white * _ALL_BUT_BLACK:  # such as depths in metres
        white = None
    black, span = (low, high - low or 1) if white is None else (0, white)
    scaled = np.nan_to_num((values.astype(np.float32) - black) / (span / 255), copy=False)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        scaled = 255 - scaled  # Pillow does this only for 8 bits or fewer
    grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _square_size(image: Image.Image) -> Size:
    """The size at which the image has square pixels. A fax of 204 x 98 dots per inch is twice as tall as its rows."""
    tags, (width, height) = getattr(image, "tag_v2", None), image.size
    try:
        across, down = (tags[ExifTags.Base.XResolution], tags[ExifTags.Base.YResolution]) if tags else image.info["dpi"]
        ratio = float(across) / float(down)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return image.size
    if tags and tags.get(ExifTags.Base.Orientation) in range(5, 9):  # Pillow gives a TIFF's size as it will turn it
        ratio = ratio and 1 / ratio
    # Outside TIFF, few programs heed the resolution, so files carry stray values. A fax's would be far from square.
    if not (ratio > 0 and (1.02 if tags else 1.9) < max(ratio, 1 / ratio) < 4.5):
        return image.size
    return (width, round(height * ratio)) if ratio > 1 else (round(width / ratio), height)


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB with square pixels and no metadata, and with any transparency laid over white."""
    size = _square_size(image)
    image.load()
    turn = None
    # Pillow turns a TIFF as it loads. `ImageOps.exif_transpose` rewrites the other tags, and fails on a bad one.
    with contextlib.suppress(Exception):
        turn = None if image.format == "TIFF" else _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image = image if image.size == size else image.resize(size)
    image.info = {}
    return image if turn is None else image.transpose(turn)


def _spaced(count: int, most: int) -> list[int]:
    """At most `most` of `count` frames, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _within(image: Image.Image, pixels: int | None) -> Image.Image:
    scale = math.sqrt((pixels or math.inf) / (image.width * image.height))
    return image if scale >= 1 else image.resize([max(int(side * scale), 1) for side in image.size], reducing_gap=3)


class _Raster:
    """A file that Pillow reads."""

    def __init__(self, image: Any, frames: int) -> None:
        self._image, self._frames, self._most_frames = image, [image.tell()], frames
        self.moves = image.format in _ANIMATED and getattr(image, "is_animated", False)
        self.is_stretched = False

    def _size(self) -> Size:
        self.is_stretched |= (size := _square_size(self._image)) != self._image.size
        return size

    def sizes(self) -> Iterator[Size]:
        image, first = self._image, self._size()
        if image.format == "TIFF":
            self._frames = []
            for frame in range(2 * (LAST_PAGE + 1)):  # room for a thumbnail of each page
                try:
                    image.seek(frame)
                except EOFError:
                    break
                if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
                    self._frames.append(frame)
                    yield self._size()
            if self._frames:
                return
            self._frames = [0]
        elif self.moves:
            if image.n_frames * math.prod(first) > MAX_ANIMATION_PIXELS:
                raise ValueError(f"its frames have more than {MAX_ANIMATION_PIXELS:,} pixels in all")
            self._frames = _spaced(image.n_frames, self._most_frames)
        yield from [first] * len(self._frames)

    def draw(self, sizes: dict[int, Size]) -> Iterator[Image.Image]:
        for number in sizes:
            self._image.seek(self._frames[number - 1])
            yield as_shown(self._image)


def _whole(file: IO[bytes]) -> bytes:
    if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
        raise ValueError(f"a PDF or a video may have at most {MAX_FILE_BYTES >> 20} MB")
    file.seek(0)
    return file.read()


def _images(pixels: bytes, sizes: Iterable[Size]) -> Iterator[Image.Image]:
    stream = io.BytesIO(pixels)
    return (Image.frombytes("RGB", size, stream.read(3 * math.prod(size))) for size in sizes)


class _Pdf:
    moves = False

    def __init__(self, file: IO[bytes]) -> None:
        self._data = _whole(file)

    def sizes(self) -> Iterator[Size]:
        return map(tuple, json.loads(confined.call("pdf", "measure", _SECONDS, self._data, LAST_PAGE + 1)))

    def draw(self, sizes: dict[int, Size]) -> Iterator[Image.Image]:
        seconds, indices = _SECONDS + _SECONDS_PER_PAGE * len(sizes), [number - 1 for number in sizes]
        return _images(confined.call("pdf", "draw", seconds, self._data, MAX_PIXELS, *indices), sizes.values())


class _Video:
    moves = True

    def __init__(self, file: IO[bytes], container: str, frames: int) -> None:
        self._data, self._container, self._most_frames = _whole(file), container, frames

    def sizes(self) -> Iterator[Size]:
        count, *self._size = json.loads(confined.call("video", "measure", _SECONDS, self._data, self._container))
        self._frames = _spaced(count, self._most_frames)
        return iter([tuple(self._size)] * len(self._frames))

    def draw(self, sizes: dict[int, Size]) -> Iterator[Image.Image]:
        seconds, indices = _SECONDS + _SECONDS_PER_FRAME * len(sizes), [self._frames[number - 1] for number in sizes]
        pixels = confined.call("video", "draw", seconds, self._data, self._container, *self._size, *indices)
        return _images(pixels, sizes.values())


_Document = _Raster | _Pdf | _Video


def _document(file: IO[bytes], formats: Sequence[str] | None, frames: int) -> _Document:
    head = file.read(1024)
    for kind, (start, container) in _VIDEOS.items():
        if re.match(start, head, re.DOTALL) and kind in (formats or [kind]):
            if importlib.util.find_spec("av") is None:
                raise InputError('reading a video needs the video extra: pip install ".[video]" in a clone')
            return _Video(file, container, frames)
    if head[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
    Image.init()
    known = None if formats is None else [name for name in formats if name in Image.OPEN]
    try:
        # Given a path in place of the file, Pillow maps it into memory and scrambles a TIFF that is on its side.
        return _Raster(Image.open(file, formats=known), frames)
    except UnidentifiedImageError:
        if b"%PDF-" in head and "PDF" in (formats or ["PDF"]):
            return _Pdf(file)
        raise


def open_source(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def file_hash(source: str | os.PathLike[str] | bytes) -> str | None:
    """A hash of a file's bytes, by which stored work notices that it changed. None if it cannot be read again."""
    if not isinstance(source, bytes) and not (os.path.isfile(source) and os.access(source, os.R_OK)):
        return None
    with open_source(source) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:16]


def pixel_hashes(images: Iterable[Image.Image]) -> list[str]:
    """Stored results hold these, so they may never change."""
    return [hashlib.sha256(f"{image.size!r}{image.tobytes()!r}".encode()).hexdigest()[:16] for image in images]


def is_plain(source: Source) -> bool:
    """Whether other programs read the same pages from this file: it is no PDF, does not move and is not stretched."""
    with contextlib.suppress(InputError), _opened(source, "", None) as document:
        if not isinstance(document, _Raster) or document.moves:
            return False
        return bool(list(document.sizes())) and not document.is_stretched
    return True


def moves(source: Source) -> bool:
    """Whether the file is a video or an animation."""
    with _opened(source, _name(source, None), None) as document:
        return document.moves


def picture_hash(source: str | os.PathLike[str] | bytes) -> str | None:
    """`file_hash`, with a mark for the kinds of file that older releases misread, whose stored work is out of date."""
    return (found := file_hash(source)) and (found if is_plain(source) else f"{found}+")


@contextlib.contextmanager
def _opened(source: Source, name: str, formats: Sequence[str] | None, frames: int = FRAMES) -> Iterator[_Document]:
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike | bytes):
                source = stack.enter_context(open_source(source))
            file = source if source.seekable() else io.BytesIO(source.read())
            file.seek(0)
            yield _document(file, formats, frames)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"there is no image at {name}") from None
    except UnidentifiedImageError:
        kinds = ", ".join(formats) if formats else "a format that Pillow reads, nor a PDF or a video"
        raise InputError(f"{name} is not an image in {kinds}") from None
    except Image.DecompressionBombError:
        raise _too_large(name, MAX_PIXELS) from None
    except Exception as error:  # on a damaged file, the decoders raise errors of every class
        raise InputError(f"cannot read {name}: {' '.join(str(error).split()) or type(error).__name__}") from None


def _too_large(name: str, limit: int) -> InputError:
    return TooManyPixels(f"{name} has more than the {limit:,} pixels that can be read: scale it down")


def _choose(sizes: Iterable[Size], name: str, pages: Pages | None, max_pages: int, max_pixels: int) -> dict[int, Size]:
    """The sizes of the chosen pages by their numbers, once they are known to be within the limits."""
    pages = pages or [range(1, sys.maxsize)]
    found = list(itertools.islice(sizes, max(own[: max_pages + 1][-1] for own in pages)))
    if absent := next((own.start for own in pages if own.start > len(found)), None):
        raise InputError(f"{name} has no page {absent}: it has {len(found)}")
    chosen = {number: found[number - 1] for own in pages for number in own[: max_pages + 1] if number <= len(found)}
    if max(chosen) > LAST_PAGE:
        raise InputError(f"{name} goes on past page {LAST_PAGE}, which is the last that can be read: split the file")
    if len(chosen) > max_pages:
        counted = "1 page" if max_pages == 1 else f"{max_pages} pages"
        raise TooManyPages(f"{name} has more than the {counted} that can be read at once")
    areas = list(map(math.prod, chosen.values()))
    if sum(areas) > max_pixels or max(areas) > MAX_PIXELS:
        raise _too_large(name, min(max_pixels, MAX_PIXELS) if max(areas) > MAX_PIXELS else max_pixels)
    for width, height in chosen.values():
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise InputError(f"{name} is {width} x {height}: one side may be at most {MAX_ASPECT} times the other")
    return chosen


def _name(source: Source, name: str | None) -> str:
    return name or (str(source) if isinstance(source, str | os.PathLike) else "the embedded image")


def measure_pages(
    source: Source,
    name: str | None = None,
    max_pixels: int = MAX_TOTAL_PIXELS,
    formats: Sequence[str] | None = None,
    *,
    pages: Pages | None = None,
    max_pages: int = MAX_PAGES,
    frames: int = FRAMES,
) -> dict[int, Size]:
    """The size of each page that `read_pages` would give, by its number. It checks the limits, and decodes nothing.

    A photo's width and height may be swapped, since its EXIF tag is not read.
    """
    with _opened(source, name := _name(source, name), formats, frames) as document:
        return _choose(document.sizes(), name, pages, max_pages, max_pixels)


def read_pages(
    source: Source,
    name: str | None = None,
    max_pixels: int = MAX_TOTAL_PIXELS,
    formats: Sequence[str] | None = None,
    *,
    pages: Pages | None = None,
    max_pages: int = MAX_PAGES,
    frames: int = FRAMES,
    page_pixels: int | None = None,
) -> list[Image.Image]:
    """Every page of a file, or those of `pages` in that order.

    Args:
        source: a path, the file's bytes, or a binary file.
        name: what an error calls it. The default is the path.
        max_pixels, max_pages: the limits for the chosen pages together. A file past them is refused, and never cut.
        formats: the formats to accept, such as `COMMON_FORMATS`. The default is all that can be read.
        frames: how many to take from a video or an animation.
        page_pixels: a page with more pixels is scaled down to these, before the next is decoded.
    """
    with _opened(source, name := _name(source, name), formats, frames) as document:
        chosen = _choose(document.sizes(), name, pages, max_pages, max_pixels)
        in_order = dict(sorted(chosen.items()))  # Pillow cannot go back in an animated PNG
        drawn = dict(zip(in_order, (_within(page, page_pixels) for page in document.draw(in_order)), strict=True))
        return [drawn[number] for number in chosen]


def read_image(
    source: Source, name: str | None = None, max_pixels: int = MAX_PIXELS, formats: Sequence[str] | None = None
) -> Image.Image:
    """`read_pages` for a caller that takes one image. A document of several pages is refused."""
    return read_pages(source, name, max_pixels, formats, max_pages=1)[0]


def drawn_shapes() -> Image.Image:
    """A picture for checks and warm-ups that were given none."""
    picture = Image.linear_gradient("L").resize((448, 336)).convert("RGB")
    ImageDraw.Draw(picture).ellipse((40, 60, 200, 220), fill="red")
    ImageDraw.Draw(picture).rectangle((260, 150, 400, 290), fill="blue")
    return picture
