"""Scaling a prompt's photos down until the prompt fits a limit on its tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel

_SMALLEST_SIDE = 112  # little can be seen below this, so a prompt that needs less is left to be refused
_LEAST_SHRINK = 0.95  # of the side, in one round


class FittedPrompt(NamedTuple):
    """A conversation's model inputs, and what was done to its photos.

    Attributes:
        inputs: the processor's output, for a batch of this conversation alone.
        loaded: the model with the `resolution` that made `inputs`. Draw heat maps with it.
        unscaled_tokens: the prompt's length before any scaling.
        note: a sentence for the user that says how the photos were scaled, or None if they were not.
    """

    inputs: Any
    loaded: LoadedModel
    unscaled_tokens: int
    note: str | None = None

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].shape[1]


def encode_within(loaded: LoadedModel, turns: Sequence[Turn], max_tokens: int) -> FittedPrompt:
    """`loaded.encode([turns])`, at a lower resolution if the prompt would have more than `max_tokens` tokens.

    If no resolution is low enough, because the text is too long or the model gives every image the same number of
    tokens, nothing is scaled. The caller then finds `tokens` above its limit.
    """
    inputs = loaded.encode([turns])
    unscaled = FittedPrompt(inputs, loaded, inputs["input_ids"].shape[1])
    photos = [part for turn in turns for part in turn.parts if isinstance(part, Image.Image)]
    if unscaled.tokens <= max_tokens or not photos:
        return unscaled

    def at(side: int) -> FittedPrompt:
        smaller = replace(loaded, resolution=side)
        return FittedPrompt(smaller.encode([turns]), smaller, unscaled.tokens)

    floor = at(_SMALLEST_SIDE).tokens
    if floor > max_tokens:
        return unscaled
    # Tokens grow about as the area does, but in steps. So each round makes a guess, and the processor checks it.
    found, side = unscaled, loaded.longest_side(photos)
    while found.tokens > max_tokens:
        shrink = math.sqrt((max_tokens - floor) / (found.tokens - floor))
        side = max(_SMALLEST_SIDE, int(side * min(shrink, _LEAST_SHRINK)))
        found = at(side)
    subject = "the image was" if len(photos) == 1 else "the images were"
    return found._replace(
        note=f"{subject} scaled to at most {side} pixels a side, which took the prompt from {unscaled.tokens} tokens "
        f"to {found.tokens}: the limit is {max_tokens}"
    )


def encode_for_answer(loaded: LoadedModel, turns: Sequence[Turn], answer_tokens: int) -> FittedPrompt:
    """The photos are scaled down if they would leave the model's context no room for the answer."""
    if loaded.takes_a_task:  # its image has a fixed size, and takes none of the decoder's context
        return FittedPrompt(loaded.encode([turns]), loaded, 0)
    context = getattr(loaded.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31
    return encode_within(loaded, turns, context - answer_tokens)
