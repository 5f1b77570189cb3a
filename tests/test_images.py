"""The one image reader. Expected pixels come from NumPy arrays, and never from another read."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile, TiffImagePlugin

from uqkernels import InputError, images
from uqkernels.images import measure_pages, parse_pages, read_image, read_pages

GREY = np.linspace(0, 255, 24 * 40).round().astype(np.uint8).reshape(24, 40)
COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
# How the upright picture is stored, for each value of the orientation tag.
STORED = {
    1: lambda x: x, 2: np.fliplr, 3: lambda x: np.rot90(x, 2), 4: np.flipud,
    5: np.transpose, 6: np.rot90, 7: lambda x: np.rot90(x, 2).T, 8: lambda x: np.rot90(x, -1),
}  # fmt: skip


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def document(kind, colours=COLOURS):
    first, *others = (Image.new("RGB", (36 + 36 * n, 72), colour) for n, colour in enumerate(colours))
    return encoded(first, kind, save_all=True, append_images=others)


def colours_of(pages):
    return [pytest.approx(page.getpixel((9, 9)), abs=3) for page in pages]


def assert_shows(image, grey, within=0):
    assert image.mode == "RGB" and image.size == grey.shape[::-1] and not image.getexif()
    assert np.abs(np.asarray(image).astype(int) - grey[..., None]).max() <= within


def pdf_of(content, page=b"/MediaBox[0 0 72 36]", *more, catalogue=b""):
    """A PDF of one page whose content is deflated. PDFium rebuilds the table of objects that it lacks."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalogue,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/Contents 4 0 R%s>>" % page,
        b"<</Length %d/Filter/FlateDecode>>stream\n%s\nendstream" % (len(content), content),
        *more,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


@pytest.mark.parametrize("kind", ["TIFF", "PDF"])
def test_every_page_is_read_or_those_that_are_chosen(tmp_path, kind):
    (path := tmp_path / "scan").write_bytes(data := document(kind))
    pages = read_pages(path)
    assert colours_of(pages) == COLOURS
    assert measure_pages(data) == {number: page.size for number, page in enumerate(pages, 1)}
    assert colours_of(read_pages(data, pages=parse_pages("3,1-2,3"))) == [COLOURS[2], *COLOURS[:2]]
    assert list(measure_pages(data, pages=parse_pages("2-"))) == [2, 3]
    with pytest.raises(InputError, match="has no page 4: it has 3"):
        read_pages(path, pages=parse_pages("1,4"))
    with pytest.raises(InputError, match="more than the 1 page"):
        read_image(path)


@pytest.mark.parametrize("text", ["", "0", "3-1", "a", "1,,2", "-2", "1-2-3", "99999"])
def test_a_wrong_choice_of_pages(text):
    with pytest.raises(InputError, match="not a choice of pages"):
        parse_pages(text)


def test_limits_are_checked_before_decoding(monkeypatch):
    long = document("TIFF", COLOURS * 6)
    assert len(read_pages(long, pages=parse_pages("17-40"))) == 2
    thin, small = encoded(Image.new("1", (402, 2)), "PNG"), document("TIFF")
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for read in (read_pages, measure_pages):
        with pytest.raises(InputError, match="more than the 16 pages"):
            read(long)
        with pytest.raises(InputError, match="more than the 15,000 pixels"):
            read(small, max_pixels=15_000)  # any two pages would fit
        with pytest.raises(InputError, match="at most 200 times"):
            read(thin)
    monkeypatch.setattr(images, "MAX_PIXELS", 7000)
    with pytest.raises(InputError, match="more than the 7,000 pixels"):
        read_pages(small)


def test_a_thumbnail_is_not_a_page_and_each_page_has_its_own_orientation():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for pixels, tags in [(GREY[:4, :4], {254: 1}), (STORED[6](GREY), {274: 6}), (GREY, {}), (GREY.T, {274: 5})]:
            Image.fromarray(pixels).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        pages = read_pages(file.getvalue())
    assert len(pages) == 3
    for page in pages:
        assert_shows(page, GREY)


def test_a_pdf_page_is_turned_cropped_and_laid_over_white():
    left_half = zlib.compress(b"1 0 0 rg 0 0 36 36 re f")
    page = read_image(pdf_of(left_half, b"/MediaBox[0 0 720 720]/CropBox[0 0 72 36]/Rotate 90"))
    assert page.size == (100, 200) and [page.getpixel((50, y)) for y in (50, 150)] == [(255, 0, 0), (255,) * 3]
    assert measure_pages(pdf_of(left_half, b"/MediaBox[0 0 14400 14400]")) == {1: (2829, 2829)}


def test_a_filled_in_form_shows_its_values():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(888)/Rect[0 0 72 36]/DA(/Helv 24 Tf 0 g)/F 4>>"
    form = b"/AcroForm<</Fields[5 0 R]/NeedAppearances true>>"
    page = read_image(pdf_of(zlib.compress(b""), b"/MediaBox[0 0 72 36]/Annots[5 0 R]", field, catalogue=form))
    assert (np.asarray(page) < 50).all(-1).sum() > 500


def test_a_pdf_that_unpacks_past_the_limits_is_refused():
    packer = zlib.compressobj()
    first, again = (packer.compress(b" " * (1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    with pytest.raises(InputError, match="limit of 1024 MB unpacked"):
        read_pages(pdf_of(first + again * 2000))
    picture = b"<</Subtype/Image/Width 30000/Height 30000/BitsPerComponent 8/ColorSpace/DeviceGray/Length 1>>"
    page = b"/MediaBox[0 0 72 36]/Resources<</XObject<</I 5 0 R>>>>"
    with pytest.raises(InputError, match="page 1 holds a picture of more than 80,000,000 pixels"):
        read_pages(pdf_of(zlib.compress(b"/I Do"), page, picture + b"stream\nx\nendstream"))


def test_threads_may_read_pdfs_at_once():
    with ThreadPoolExecutor(2) as pool:
        pages = pool.map(read_image, [document("PDF", [colour]) for colour in COLOURS[:2]])
    assert colours_of(pages) == COLOURS[:2]


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "JPEG", "WEBP", "PNG"])
def test_a_phones_photo_is_turned_once(kind):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    data = encoded(Image.fromarray(STORED[6](GREY)).convert("RGB"), kind, exif=exif.tobytes(), quality=95)
    assert_shows(read_image(data, formats=images.COMMON_FORMATS), GREY, within=8)
    if kind == "HEIF":  # the brand that Android writes, which the AVIF reader is asked about first
        assert_shows(read_image(data[:8] + b"mif1" + data[12:]), GREY, within=8)


@pytest.mark.parametrize(
    "values",
    [
        GREY / np.float32(255), GREY.astype(np.float32), GREY * np.float32(257), GREY / np.float32(127.5) - 1,
        np.where(GREY == 0, np.nan, np.where(GREY == 255, 1.03, GREY / 255)).astype(np.float32),
        GREY * np.float32(5 / 255), GREY * np.float32(0.01 / 255),
        GREY.astype(np.int32), GREY * np.int32(257), GREY * np.int32(8_000_000), GREY * np.int32(10) - 1000,
        GREY.astype(np.uint16), (GREY * (4095 / 255)).astype(np.uint16), GREY * np.uint16(257),
    ],
    ids=lambda values: f"{values.dtype} {np.nanmin(values):g} to {np.nanmax(values):g}",
)  # fmt: skip
def test_deep_grey_shows_the_picture(values):
    assert_shows(read_image(encoded(Image.fromarray(values), "TIFF")), GREY)


def test_deep_grey_in_which_zero_is_white():
    for values in ((255 - GREY) * np.uint16(257), (255 - GREY) / np.float32(255)):
        assert_shows(read_image(encoded(Image.fromarray(values), "TIFF", tiffinfo={262: 0})), GREY)


def test_a_dim_deep_picture_is_not_brightened():
    for values in ((GREY // 3) * np.uint16(257), (GREY // 3) / np.float32(255), (GREY // 3).astype(np.int32)):
        assert_shows(read_image(encoded(Image.fromarray(values), "TIFF")), GREY // 3)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK", "P", "I", "F"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_is_upright_by_path(tmp_path, mode, compression):
    for orientation, stored in STORED.items():
        image = Image.fromarray(stored(GREY)).convert(mode)
        image.save(tmp_path / "a.tif", compression=compression, tiffinfo={274: orientation})
        assert_shows(read_image(tmp_path / "a.tif"), GREY)


def test_a_photo_is_upright_though_another_tag_is_malformed():
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 4, b"abc")  # XResolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert_shows(read_image(encoded(Image.fromarray(STORED[6](GREY)), "JPEG", exif=exif, quality=95)), GREY, within=4)
    assert_shows(read_image(encoded(Image.fromarray(GREY), "PNG", exif=b"Exif\0\0not a directory")), GREY)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", images.COMMON_FORMATS)
def test_a_truncated_file_is_an_input_error(kind):
    pillow_heif.register_heif_opener()
    data = encoded(Image.effect_noise((64, 64), 60).convert("RGB"), kind)
    for size in (0, 20, len(data) // 2):
        with pytest.raises(InputError, match="the photo"):
            read_pages(data[:size], "the photo")


def test_a_format_that_is_not_listed_is_refused():
    with pytest.raises(InputError, match="not an image in PNG, HEIF"):
        read_pages(document("PDF"), formats=("PNG", "HEIF"))
