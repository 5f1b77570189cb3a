import pillow_heif
from PIL import Image


def enable_saving():
    """Only the writer, so that reading is left to the package's own decoder."""
    Image.register_save("HEIF", pillow_heif.as_plugin._save)
    Image.register_save_all("HEIF", pillow_heif.as_plugin._save_all)
    Image.register_extension("HEIF", ".heic")
