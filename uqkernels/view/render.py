"""The view's markup, as a fragment for a notebook or as a whole page."""

import base64
import functools
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple, Protocol

import jinja2
import numpy as np
from PIL import Image, ImageOps

from uqkernels.files.writing import write_file
from uqkernels.view.spotlight import spotlights

_PHOTO_SIDE = 1280  # enough to read a receipt
_MEANINGS = {
    "check": "Asked whether the object is in the image: the log-odds of yes over no",
    "image_information": "How much less sure the model is of these words when the core of the image is hidden",
    "image_support": "How much less likely these words are when the core of the image is hidden",
    "attention": "The log of the share of attention that these words pay to the image",
    "lens": "How closely the best patch of the image resembles these words inside the model",
    "lens_contrast": "How far that patch stands out from the others",
    "logprob": "The log-probability of these words",
    "surprise": "The log-odds of the model saying something else",
    "entropy": "The entropy of the least certain token, in nats",
    "reask": "The log-odds of another answer when the question is put in other words",
    "rivals": "The log-odds of a rival word in place of this one, such as another colour",
    "asked": "The log-odds of a rival word when the model is asked for this property or count",
    "sight": "How much less likely these words are when the whole image is hidden",
    "sentence": "Asked whether the image shows the whole sentence: the log-odds of yes over no",
    "given": "The model did not choose these words, so their own probability does not count",
    "second_look": "The log-odds that an enlarged crop of the place bears the claim out",
    "count_surprise": "The log-odds of another count in place of this one",
    "value_surprise": "The log-odds of another value, leaving out JSON's punctuation",
    "weakest_token": "The log-odds against the value's least likely token",
    "ending": "The log-odds against the value ending as it does",
}


@functools.cache
def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_asset), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)


class Page(NamedTuple):
    """A whole document, and the Content-Security-Policy under which nothing but its own styles and scripts runs."""

    html: str
    policy: str


def _page(template: str, styles: Sequence[str], scripts: Sequence[str], connect: str = "none", **values: Any) -> Page:
    """`template` with the named assets inside it. Its scripts may `connect` to "none" or to "self"."""
    own = {"style": [_asset(name) for name in styles], "script": [_asset(name) for name in scripts]}
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:", f"connect-src '{connect}'"]
    for kind, texts in own.items():
        digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in texts)
        rules.append(f"{kind}-src " + " ".join(f"'sha256-{digest}'" for digest in digests))
    policy = "; ".join(rules)
    return Page(_render(template, policy=policy, styles=own["style"], scripts=own["script"], **values), policy)


def asking_page(needs_key: bool, max_bytes: int, max_images: int) -> Page:
    """The page at a server's `/`. It keeps its requests within the server's two limits."""
    styles, scripts = ["page.css", "view.css", "ask.css"], ["view.js", "attachments.js", "ask.js"]
    return _page("ask.html", styles, scripts, "self", needs_key=needs_key, max_bytes=max_bytes, max_images=max_images)


def _render(template: str, **values: Any) -> str:
    # A question from the command line may hold lone surrogates, which no file or response can.
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace").decode()


def _data_url(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


class ShownClaim(Protocol):
    """What the code here reads of a `Claim`. The template also shows its text, its doubt and its signals."""

    @property
    def start(self) -> int: ...

    @property
    def stop(self) -> int: ...

    @property
    def image_attention(self) -> Sequence[float]: ...


@dataclass(frozen=True)
class View:
    """What `uq.show` returns. A notebook displays it, and `save` writes it as a page that needs no other file.

    `boxes` has each photo's token boxes. Without them the photos do not light up, and `no_maps` says why.
    """

    text: str
    claims: Sequence[ShownClaim] = field(repr=False)
    weights: str | None = None
    truncated: bool = False
    question: str | None = None
    photos: Sequence[Image.Image] = field(default=(), repr=False)
    boxes: Sequence[np.ndarray] | None = field(default=None, repr=False, compare=False)
    no_maps: str | None = None
    unchecked: Sequence[tuple[int, int]] = field(default=(), repr=False)

    def html(self) -> str:
        """The whole page."""
        return _page("saved.html", ["page.css", "view.css"], ["view.js"], **self._values()).html

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(path, self.html())

    def _repr_html_(self) -> str:
        return _render("notebook.html", style=_asset("view.css"), script=_asset("view.js"), **self._values())

    def _pieces(self) -> Iterator[tuple[str, int | None]]:
        """The whole text in order, each piece with the index of its claim if it is one, or -1 if it is unchecked."""
        at, claims = 0, ((claim.start, claim.stop, index) for index, claim in enumerate(self.claims))
        for start, stop, index in sorted([*claims, *((*span, -1) for span in self.unchecked)]):
            yield self.text[at:start], None
            yield self.text[max(at, start) : stop], index
            at = stop
        yield self.text[at:], None

    def _figures(self) -> list[dict[str, Any]]:
        """Each photo, with what is drawn over it for each claim."""
        figures: list[dict[str, Any]] = []
        for photo in self.photos:
            small = ImageOps.contain(photo, (_PHOTO_SIDE,) * 2) if max(photo.size) > _PHOTO_SIDE else photo
            url = _data_url(small, "jpeg", quality=88, comment=b"")  # Pillow would copy the file's own comment
            figures.append({"url": url, "width": small.width, "height": small.height, "layers": []})
        for index, claim in enumerate(self.claims):
            if self.boxes and any(claim.image_attention):
                for figure, (shade, box) in zip(figures, spotlights(self.boxes, claim.image_attention), strict=True):
                    black = Image.merge("LA", (Image.new("L", shade.size), shade))
                    figure["layers"].append({"claim": index, "url": _data_url(black, "png"), "box": box})
        return figures

    def _values(self) -> dict[str, Any]:
        return {"view": self, "pieces": list(self._pieces()), "figures": self._figures(), "meanings": _MEANINGS}
