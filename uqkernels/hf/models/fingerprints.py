"""Hashes that tell one checkpoint from another, from a few values of each weight.

A name cannot do that: local folders are overwritten, and adapters change weights under the same name. Each of
the three hashes is stored in users' files, so none of them may ever change.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.hf.models.anatomy import unwrap


def digest(*parts: Any) -> str:
    """A hash of tensors' contents and of other values' `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            state.update(f"{part.dtype}{tuple(part.shape)}".encode())
            state.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]


def _sample(weight: Tensor, count: int = 256) -> Tensor:
    """About `count` values from all over `weight`."""
    flat = weight.detach().reshape(-1)
    return flat[:: len(flat) // count | 1]


def describe_model(model: Any) -> dict[str, str]:
    """The `dtype` and the hash of all `weights`, for results and calibrations. A copy or a new name keeps both."""
    model = unwrap(model)
    values = torch.cat([_sample(weight, 8).to(model.device, torch.float32) for weight in model.parameters()])
    # Sorted, since transformers renames and reorders modules between versions.
    return {"dtype": str(model.dtype).removeprefix("torch."), "weights": digest(values.cpu().sort().values)}


def sign_fingerprint(model: Any) -> str:
    """A hash of the weights' signs, for TLC-L, whose estimators serve a checkpoint in any dtype."""
    return digest(sorted({digest(_sample(weight).signbit()) for weight in model.parameters() if weight.dim() == 2}))


def vision_fingerprint(model: Any, tower: nn.Module, *settings: Any) -> str:
    """A hash of `settings` and of the weights in `tower` that are not the decoder's, for stored vision features."""
    language = {id(weight) for weight in model.get_decoder().parameters()}
    weights = [weight for weight in tower.parameters() if id(weight) not in language] or list(tower.parameters())
    return digest(*settings, *map(_sample, weights))
