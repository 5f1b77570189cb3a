"""Redraws docs/claims.png: the page of `uqkernels ask --html`, with the pointer on a claim that the model invented.

    python -m bench.claims.picture

It runs the default model, and needs Chromium on the PATH. The picture is set in Inter if that font is installed.
"""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from uqkernels.cli import main

ROOT = Path(__file__).parents[2]
PHOTO = ROOT / "examples/photos/astronaut.png"
QUESTION, TOKENS = "Describe this scene and everything in the background.", 65
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
INVENTED = "compartment"  # the suit has none on its chest


def screenshot(page_file: Path) -> Image.Image:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1100, "height": 900}, device_scale_factor=1.5)
        page.goto(page_file.as_uri())
        page.locator(".uq-claim.uq-doubtful", has_text=INVENTED).first.hover()  # it fails if that is no longer caught
        return Image.open(io.BytesIO(page.locator("main").screenshot())).convert("RGB")


def save(picture: Image.Image) -> None:
    """With a palette, which makes the file a third of the size."""
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(ROOT / "docs/claims.png", optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "answer.html"
        if status := main(["ask", str(PHOTO), QUESTION, "--max-new-tokens", str(TOKENS), "--html", str(file)]):
            raise SystemExit(status)
        save(screenshot(file))
