"""The one image reader. Expected pixels come from NumPy arrays, and never from another read."""

import io
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFile, TiffImagePlugin

from tests.support.pictures import COLOURS, document, encoded
from uqkernels import InputError
from uqkernels.files import images
from uqkernels.files.images import measure_pages, parse_pages, read_image, read_pages

GREY = np.linspace(0, 255, 24 * 40).round().astype(np.uint8).reshape(24, 40)
# How the upright picture is stored, for each value of the orientation tag.
STORED = {
    1: lambda x: x, 2: np.fliplr, 3: lambda x: np.rot90(x, 2), 4: np.flipud,
    5: np.transpose, 6: np.rot90, 7: lambda x: np.rot90(x, 2).T, 8: lambda x: np.rot90(x, -1),
}  # fmt: skip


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


def video(container="mp4", codec="libx264", count=29, rotation=0):
    """Frame n is grey 8 n, with a red left edge."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=10, width=64, height=48, options={"g": "12", "crf": "10"})
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames(count):
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return file.getvalue()


def frames(count):
    for number in range(count):
        (frame := Image.new("RGB", (64, 48), (8 * number,) * 3)).paste("red", (0, 0, 16, 48))
        yield frame


def animation(kind, count=29):
    first, *others = frames(count)
    return encoded(first, kind, save_all=True, append_images=others, lossless=True)


@pytest.mark.parametrize(
    "kind", ["GIF", "PNG", "WEBP", "AVIF", "mp4 libx264", "mov libx264", "webm libvpx", "avi mpeg4"]
)
def test_a_video_or_an_animation_gives_evenly_spaced_frames(kind):
    data = video(*kind.split()) if " " in kind else animation(kind)
    pages = read_pages(data, formats=images.COMMON_FORMATS)
    assert [round(page.getpixel((40, 24))[1] / 8) for page in pages] == list(range(0, 29, 4))


def test_the_frames_of_an_animation_may_be_chosen_in_any_order():
    pages = read_pages(animation("PNG", 4), pages=parse_pages("3,2"))
    assert [page.getpixel((40, 24))[1] for page in pages] == [16, 8]


def test_a_short_video_is_whole_and_a_phones_is_upright():
    pages = read_pages(video(count=3, rotation=-90))  # turned clockwise, its left edge is at the top
    assert [page.size for page in pages] == [(48, 64)] * 3 and pages[0].getpixel((24, 4))[0] > 200
    with pytest.raises(InputError, match="more than the 1 page"):
        read_image(animation("GIF", 2))
    assert len(read_pages(animation("MPO", 2))) == 1  # a phone's JPEG, with a depth map


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 98), "compression": "group3"}, (204, 204)),
        ("TIFF", {"dpi": (204, 196)}, (204, 102)),
        ("TIFF", {"dpi": (204, 391)}, (391, 98)),
        ("TIFF", {"dpi": (204, 98), "tiffinfo": {274: 6}}, (204, 204)),
        ("PNG", {"dpi": (204, 98)}, (204, 204)),
        ("JPEG", {"dpi": (72, 96)}, (204, 98)),
        ("TIFF", {"dpi": (300, 1)}, (204, 98)),
    ],
)
def test_a_fax_has_square_pixels(kind, options, size):
    data = encoded(Image.new("1", (204, 98)), kind, **options)
    assert read_image(data).size == measure_pages(data)[1] == size


def test_pages_past_the_last_that_can_be_read_are_not_dropped(monkeypatch):
    monkeypatch.setattr(images, "LAST_PAGE", 4)
    for kind in ("TIFF", "PDF"):
        assert list(measure_pages(document(kind), pages=parse_pages("2-9"))) == [2, 3]
        for choice in ("3-5", "3-"):
            with pytest.raises(InputError, match="goes on past page 4"):
                read_pages(document(kind, COLOURS * 2), pages=parse_pages(choice))


@pytest.mark.parametrize("form", [b"/AcroForm<</Fields[5 0 R]/NeedAppearances true>>", b""], ids=["whole", "split"])
def test_a_filled_in_form_shows_its_values(form):
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(total)/V(888)/Rect[0 0 72 36]/DA(/Helv 24 Tf 0 g)/F 4>>"
    page = read_image(pdf_of(zlib.compress(b""), b"/MediaBox[0 0 72 36]/Annots[5 0 R]", field, catalogue=form))
    assert (np.asarray(page) < 50).all(-1).sum() > 500


@pytest.mark.parametrize("left", [b"", b"/FT/Tx", b"/T(a)"])
def test_a_field_that_was_cut_off_from_its_form_shows_its_value(left):
    def ink(flags):
        field = b"<</Type/Annot/Subtype/Widget%s/Rect[0 0 72 36]/F %d/AP<</N 6 0 R>>>>" % (left, flags)
        look = b"<</Subtype/Form/BBox[0 0 72 36]/Length 14>>stream\n0 0 36 36 re f\nendstream"
        page = read_image(pdf_of(zlib.compress(b""), b"/MediaBox[0 0 72 36]/Annots[5 0 R]", field, look))
        return (np.asarray(page) < 50).mean()

    assert ink(4) == pytest.approx(0.5, abs=0.02) and ink(2) == 0  # the second is hidden


def test_text_that_no_font_can_draw_is_refused_by_the_fonts_name():
    font = (
        b"<</Type/Font/Subtype/Type0/BaseFont/STSong-Light/Encoding/UniGB-UCS2-H/DescendantFonts[<</Type/Font"
        b"/Subtype/CIDFontType0/BaseFont/STSong-Light/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 2>>>>]>>"
    )
    resources, text = b"/Resources<</Font<</F 5 0 R>>>>", b"BT /F 24 Tf 2 5 Td %s Tj ET"

    def ink(shown, in_a_field=False):
        field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/Rect[0 0 72 36]/F 4/AP<</N 7 0 R>>>>"
        look = b"<</Subtype/Form/BBox[0 0 72 36]%s/Length %d>>stream\n%s\nendstream"
        content, more = (b"", b"/Annots[6 0 R]") if in_a_field else (text % shown, resources)
        objects = font, field, look % (resources, len(text % shown), text % shown)
        page = read_image(pdf_of(zlib.compress(content), b"/MediaBox[0 0 72 36]" + more, *objects))
        return (np.asarray(page) < 50).all(-1).sum()

    assert ink(b"<00410020>") > 100 and ink(b"3 Tr <4e2d>") == 0  # a letter A, and the hidden text of a scan
    for in_a_field in (False, True):
        try:
            assert ink(b"<00414e2d>", in_a_field) > ink(b"<0041>") + 100  # where a Chinese font is installed
        except InputError as error:
            assert "page 1 needs the font STSong-Light" in str(error)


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
    videos = {"MP4": ("mp4",), "WEBM": ("webm", "libvpx"), "AVI": ("avi", "mpeg4")}
    data = video(*videos[kind]) if kind in videos else encoded(Image.effect_noise((64, 64), 60).convert("RGB"), kind)
    for size in (0, 20, 200 if kind in videos else len(data) // 2):
        with pytest.raises(InputError, match="the photo"):
            read_pages(data[:size], "the photo")


def test_a_format_that_is_not_listed_is_refused():
    with pytest.raises(InputError, match="not an image in PNG, HEIF"):
        read_pages(document("PDF"), formats=("PNG", "HEIF"))


def test_a_video_without_its_extra_names_the_extra(monkeypatch):
    data = video("mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="video extra"):
        images.read_pages(data)
