"""A processor's output, made ready for generation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import Anatomy

# Inputs with one entry per prompt token, on their last axis.
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


def pad_left(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `inputs` with any padding on the right moved to the left."""
    if not isinstance(inputs, Mapping) or not isinstance(inputs.get("input_ids"), Tensor):
        raise InputError('inputs must be the processor\'s output, with return_tensors="pt"')
    moved = dict(inputs)
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if ids.dim() != 2 or ids.numel() == 0:
        raise InputError(f"input_ids must be [batch, length] and not empty, not {list(ids.shape)}")
    if mask is None:
        return moved
    if mask.shape != ids.shape:
        raise InputError(f"attention_mask is {list(mask.shape)}, and input_ids {list(ids.shape)}")
    if mask[:, -1].all():
        return moved
    if not mask.any(1).all():
        raise InputError("a prompt is empty: its attention_mask is all zeros")
    trailing = (mask.flip(1).cumsum(1) == 0).sum(1, keepdim=True)
    source = (torch.arange(mask.shape[1], device=mask.device) - trailing) % mask.shape[1]
    for name in _PER_TOKEN:
        if (x := inputs.get(name)) is not None:
            shape = (*x.shape[:-2], *source.shape)
            moved[name] = x.expand(shape).gather(-1, source.expand(shape))
    if (embeds := inputs.get("inputs_embeds")) is not None:
        moved["inputs_embeds"] = embeds.take_along_dim(source[..., None], dim=1)
    return moved


def for_generation(anatomy: Anatomy, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder takes padding on the right, and Donut's has no `input_ids`."""
    if anatomy.has_encoder and isinstance(inputs, Mapping) and inputs.keys() & {"input_ids", "pixel_values"}:
        return dict(inputs)
    return pad_left(inputs)


def batch_size(inputs: Mapping[str, Any]) -> int:
    return len(inputs["input_ids" if "input_ids" in inputs else "pixel_values"])
