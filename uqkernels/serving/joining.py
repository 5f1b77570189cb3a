"""Making one batch out of prompts that were each prepared alone, so that no image goes through the processor twice."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Inputs = Mapping[str, Any]

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# With this many axes, the second counts an image's tiles, and processors pad it with zeros.
_TILED = {"pixel_values": 5, "pixel_attention_mask": 4}


def _is_tiled(name: str, value: Tensor) -> bool:
    return _TILED.get(name) == value.dim()


def image_layout(inputs: Inputs) -> Hashable:
    """Prompts can be joined if this is the same for all of them. It is empty for a text, which joins any."""

    def shape(name: str, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return None if isinstance(value, list) else repr(value)
        return tuple(value.shape[2 if _is_tiled(name, value) else 1 :])

    return tuple(sorted((name, shape(name, value)) for name, value in inputs.items() if name not in _PER_TOKEN))


def join(prompts: Sequence[Inputs], pad_token: int) -> dict[str, Any]:
    """A left-padded batch, as the processor would have made it. The prompts must have one `image_layout`."""
    if len(prompts) == 1:
        return dict(prompts[0])
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for own in prompts for name in own):
        values = [own[name] for own in prompts if name in own]
        if name in _PER_TOKEN:
            rows = [own[name][0] if name in own else torch.zeros_like(own["input_ids"][0]) for own in prompts]
            batch[name] = pad_sequence(rows, True, pad_token if name == "input_ids" else 0, "left")
        elif not isinstance(values[0], Tensor):
            batch[name] = [x for value in values for x in value] if isinstance(values[0], list) else values[0]
        elif _is_tiled(name, values[0]):
            batch[name] = pad_sequence([image for value in values for image in value], batch_first=True)
        else:
            batch[name] = torch.cat(values)
    return batch
