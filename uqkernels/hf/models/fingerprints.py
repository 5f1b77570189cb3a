"""Hashes that tell one checkpoint from another, from a few values of each weight.

A name cannot do that: local folders are overwritten, and adapters change weights under the same name. Each
hash is stored in users' files, so none of them may ever change.

The bytes of a quantised layer depend on the device and on whether it has run yet. So those layers have a hash of their
own, `quantised_fingerprint`, and the others take in only their scheme.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.files.hashing import digest
from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.placement import input_device, stored_weight
from uqkernels.hf.models.quantisation import scheme, weight_columns


def _sample(weight: Tensor, count: int = 256) -> Tensor:
    """About `count` values from all over `weight`."""
    flat = weight.detach().reshape(-1)
    return flat[:: len(flat) // count | 1]


def _schemes(model: nn.Module) -> dict[str, str]:
    return {name: own for name, layer in model.named_modules() if (own := scheme(layer))}


def _weights(model: nn.Module, schemes: dict[str, str]) -> Iterator[Tensor]:
    """The values of each parameter outside the quantised layers, with tied ones once."""
    parameters, tied = dict(model.named_parameters()), getattr(model, "all_tied_weights_keys", None) or {}
    for name, parameter in parameters.items():
        source = parameters.get(tied.get(name, ""))
        if name.rpartition(".")[0] in schemes or (source is not None and (source.is_meta or parameter.is_meta)):
            continue  # offloading unties weights
        yield stored_weight(model, name) if parameter.is_meta else parameter


def quantised_fingerprint(model: nn.Module) -> dict[str, str]:
    """`{"quantised": hash}` of the quantised layers' weights, or nothing if `model` has none.

    It hashes their signs, which no kernel's rounding changes. Other training or another way of quantising changes some
    of them, if only by rounding a small weight to zero.
    """
    hashes = [digest(weight_columns(x).sign().to(torch.int8)) for x in model.modules() if scheme(x)]
    return {"quantised": digest(sorted(hashes))} if hashes else {}


@functools.singledispatch  # another engine registers what stands in for its model
def describe_model(model: Any, dtype: torch.dtype | None = None) -> dict[str, str]:
    """The `dtype`, and hashes of the `weights` and of any `quantised` ones, for results and calibrations.

    A copy or a new name keeps them. With `dtype`, they are those that the model would have if it were loaded in that.
    """
    model = unwrap(model)
    schemes, device = _schemes(model), input_device(model)
    values = torch.cat([_sample(weight, 8).to(device, torch.float32, copy=True) for weight in _weights(model, schemes)])
    values = values if dtype is None else values.to(dtype).float()
    # Sorted, since transformers renames and reorders modules between versions.
    weights = digest(values.cpu().sort().values, *sorted(set(schemes.values())))
    return {
        "dtype": str(dtype or model.dtype).removeprefix("torch."),
        "weights": weights,
        **quantised_fingerprint(model),
    }


def sign_fingerprint(model: Any) -> str:
    """A hash of the weights' signs, for TLC-L, whose estimators serve a checkpoint in any dtype."""
    weights = _weights(model, _schemes(model))
    return digest(sorted({digest(_sample(weight).signbit()) for weight in weights if weight.dim() == 2}))


def vision_fingerprint(model: Any, tower: nn.Module, *settings: Any) -> str:
    """A hash of `settings` and of the weights in `tower` that are not the decoder's, for stored vision features."""
    language, schemes = {id(weight) for weight in model.get_decoder().parameters()}, _schemes(tower)
    plain = {name: x for name, x in tower.named_parameters() if name.rpartition(".")[0] not in schemes}
    names = [name for name, weight in plain.items() if id(weight) not in language] or list(plain)
    quantised = (*sorted({*schemes.values()}), *quantised_fingerprint(tower).values())
    return digest(*settings, *(_sample(stored_weight(tower, name)).clone() for name in names), *quantised)
