"""The requests that `uqkernels bench` times. Each round has a new image, so that nothing can be cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from uqkernels.baselines import Question
from uqkernels.hf.models import random_llava
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel


@dataclass(frozen=True)
class Requests:
    """One question about one photo."""

    loaded: LoadedModel
    image: Image.Image
    text: str

    def question(self, seed: int) -> Question:
        """The photo loses a few columns, which makes it a new image. Its middle is marked as the evidence."""
        image = self.image.crop((min(seed % 31, self.image.width // 16), 0, *self.image.size))
        return Question([image], self.text, [(0.25, 0.25, 0.75, 0.75)], seed)


class _Numbers:
    """Takes the place of a tokenizer for a model that has none: a token's text is its id."""

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return " ".join(map(str, ids))


class _RandomLlava(LoadedModel):
    """`random_llava` has no processor. Every prompt has the same text tokens, around the pixels of its image."""

    @property
    def tokenizer(self) -> Any:
        return _Numbers()

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> Any:
        inputs = random_llava.prompt(self.model)
        side = inputs.pop("pixel_values").shape[-1]
        images = [part for (turn,) in conversations for part in turn.parts if not isinstance(part, str)]
        arrays = [np.asarray(image.resize((side, side))) for image in images]
        pixels = torch.from_numpy(np.stack(arrays)).movedim(3, 1) / 127.5 - 1
        inputs = {name: x.repeat(len(images), 1) for name, x in inputs.items()}
        return {**inputs, "pixel_values": pixels.contiguous().to(self.model.device, self.model.dtype)}


def random_requests(model: Any) -> Requests:
    """Requests to a model from `random_llava.llava`, about an image of noise."""
    noise = np.random.default_rng(0).integers(0, 256, (336, 336, 3), dtype=np.uint8)
    return Requests(_RandomLlava(model, processor=None), Image.fromarray(noise), "")
