"""Measures and draws the pages of a PDF with pypdfium2. `confined.py` runs this in a process of its own."""

import ctypes
import json
import math
import unicodedata
from collections.abc import Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

DOTS_PER_INCH = 200
MAX_PAGE_PIXELS = 8_000_000  # a page larger than A3 is drawn at fewer dots per inch
_POINTS_PER_INCH = 72
_INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)  # such as the OCR text of a scan


class _Document(pypdfium2.PdfDocument):
    def get_formtype(self) -> int:
        """PDFium draws fields only in a form, and a page that was split from one has fields and no /AcroForm."""
        return super().get_formtype() or raw.FORMTYPE_ACRO_FORM


def _scale(width: float, height: float) -> float:
    return min(DOTS_PER_INCH / _POINTS_PER_INCH, math.sqrt(MAX_PAGE_PIXELS / max(width * height, 1)))


def _size(document: Any, index: int) -> list[int]:
    points = document.get_page_size(index)
    return [math.ceil(side * _scale(*points)) for side in points]


def measure(data: bytes, most: int) -> Iterator[bytes]:
    """As JSON, the width and height at which each of the first `most` pages will be drawn. No page is parsed."""
    document = _Document(data)
    yield json.dumps([_size(document, index) for index in range(min(len(document), most))]).encode()


def _missing_font(page: Any) -> str | None:
    """The name of a font that the file does not hold, if what is installed cannot draw one of its letters."""
    text = page.get_textpage()
    for index in range(text.count_chars()):
        code, owner = raw.FPDFText_GetUnicode(text, index), raw.FPDFText_GetTextObject(text, index)
        if not owner or raw.FPDFTextObj_GetTextRenderMode(owner) in _INVISIBLE:
            continue
        font = raw.FPDFTextObj_GetFont(owner)
        if raw.FPDFFont_GetIsEmbedded(font) or unicodedata.category(chr(code))[0] not in "LN":
            continue
        if not raw.FPDFFont_GetGlyphPath(font, code, 12) and not _draws_another_way(page, owner, text, index):
            return pypdfium2.PdfFont(font).get_base_name()
    return None


def _draws_another_way(page: Any, owner: Any, text: Any, index: int) -> bool:
    """A font that numbers its glyphs cannot be asked for a letter, so we look whether its text leaves any ink."""
    if not raw.FPDFText_HasUnicodeMapError(text, index) and ord("\u2e80") <= raw.FPDFText_GetUnicode(text, index):
        return False
    drawn = raw.FPDFTextObj_GetRenderedBitmap(page.pdf, page, owner, 2)
    return bool(drawn) and any(bytes(pypdfium2.PdfBitmap.from_raw(drawn).buffer)[3::4])


def _show_loose_fields(document: Any, page: Any) -> None:
    """Splitting a form can cut a field off from its name and type. PDFium then draws it only as another annotation."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        field = raw.FPDFPage_GetAnnot(page, index)
        is_widget = raw.FPDFAnnot_GetSubtype(field) == raw.FPDF_ANNOT_WIDGET
        if is_widget and raw.FPDFAnnot_GetFormFieldType(document.formenv, field) <= raw.FPDF_FORMFIELD_UNKNOWN:
            stamp = ctypes.create_string_buffer("Stamp\0".encode("utf-16-le"))
            raw.FPDFAnnot_SetStringValue(field, b"Subtype", ctypes.cast(stamp, raw.FPDF_WIDESTRING))
        raw.FPDFPage_CloseAnnot(field)


def draw(data: bytes, max_image_pixels: int, *indices: int) -> Iterator[memoryview]:
    """The RGB pixels of these pages, row by row. PDFium would silently leave out what the two checks look for."""
    document = _Document(data)
    document.init_forms()
    for index in indices:
        page = document[index]
        for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
            if math.prod(picture.get_px_size()) > max_image_pixels:
                raise ValueError(f"page {index + 1} holds a picture of more than {max_image_pixels:,} pixels")
        _show_loose_fields(document, page)
        scale = _scale(*document.get_page_size(index))
        bitmap = page.render(scale, rev_byteorder=True, force_bitmap_format=raw.FPDFBitmap_BGR)
        if [bitmap.width, bitmap.height] != _size(document, index):
            raise ValueError(f"page {index + 1} has no definite size")
        if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:  # so that fields count as text
            page.close()
            page = document[index]
        if font := _missing_font(page):
            raise ValueError(
                f"page {index + 1} needs the font {font}, which is neither in the file nor installed: install it or "
                "one for the same script, or print the file to a new PDF where it shows"
            )
        pixels = memoryview(bitmap.buffer).cast("B")
        yield from (pixels[row * bitmap.stride :][: 3 * bitmap.width] for row in range(bitmap.height))
        page.close()
