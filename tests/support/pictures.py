"""Image files as bytes. Only Pillow is needed, so vLLM's tests can use them too."""

import io

from PIL import Image

COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def document(kind, colours=COLOURS):
    first, *others = (Image.new("RGB", (36 + 36 * n, 72), colour) for n, colour in enumerate(colours))
    return encoded(first, kind, save_all=True, append_images=others)
