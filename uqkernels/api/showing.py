"""`uq.show`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.photos import Photos, as_the_processor_saw, placed_tokens
from uqkernels.scoring.answer import Answer, plain_view
from uqkernels.view.render import View


def view_of(loaded: LoadedModel, photos: Sequence[Image.Image], answer: Answer, question: str | None = None) -> View:
    """Where the tokens cannot be placed in the photos, the view still has the claims, and says why it has no maps."""
    view = replace(plain_view(answer), question=question, photos=photos)
    try:
        return replace(view, boxes=placed_tokens(loaded, photos, len(answer.image_attention)))
    except UnsupportedError as error:
        return replace(view, no_maps=str(error))


def show(model: Any, processor: Any, images: Photos, answer: Answer, *, question: str | None = None) -> View:
    """An answer with its claims coloured, beside photos that light up for the claim under the pointer.

        (answer,) = uq.generate(model, inputs, processor=processor, claims=True)
        view = uq.show(model, processor, "photo.jpg", answer)    # a notebook displays it
        view.save("answer.html")

    `images` are as for `uq.heatmap`. A `question` is shown above the answer.
    """
    if not isinstance(answer, Answer):
        raise InputError(f"show() takes one Answer, not {type(answer).__name__}")
    return view_of(LoadedModel(model, processor, "native"), as_the_processor_saw(processor, images), answer, question)
