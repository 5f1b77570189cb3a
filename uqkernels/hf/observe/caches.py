"""Reading the cache that `generate` filled, without changing it."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import RESUMABLE_LAYERS, Anatomy

_READABLE = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")


def _own_layers(anatomy: Anatomy, cache: Any) -> list[Any]:
    own = (index for index in anatomy.attention_layers if index not in anatomy.shared_keys)
    return [cache.layers[index] for index in own if index < len(cache.layers)]


def is_readable(anatomy: Anatomy, cache: Any) -> bool:
    """Whether a side pass can go on from `cache`. It cannot from one that is quantised or offloaded."""
    return (
        hasattr(cache, "layers")
        and not getattr(cache, "offloading", False)
        and set(anatomy.layer_kinds) <= set(RESUMABLE_LAYERS)
        and all(type(layer).__name__ in _READABLE for layer in _own_layers(anatomy, cache))
    )


def fork_states(anatomy: Anatomy, cache: Any, rows: Tensor) -> Any:
    """A cache with copies of the recurrent layers' states for the sequences `rows`, and no keys."""
    fork = copy.copy(cache)
    fork.layers = [
        cache_utils.DynamicLayer() if index in anatomy.attention_layers else copy.deepcopy(layer)
        for index, layer in enumerate(cache.layers)
    ]
    fork.reorder_cache(rows)
    return fork


class CacheGuard:
    """Tells whether a cache still holds what one `generate` call left in it."""

    def __init__(self, anatomy: Anatomy, cache: Any, prompt_length: int) -> None:
        """Made after the prefill."""
        self._cache = cache
        self._layers = _own_layers(anatomy, cache)
        self._column = prompt_length - 1
        # Tensors made in inference mode count no versions, so also keep values that depend on the whole prompt.
        self._witness = self._read_witness().clone()
        self._versions: list[tuple[int, int]] | None = None

    def _read_witness(self) -> Tensor:
        full = [layer for layer in self._layers if not layer.is_sliding]
        # The whole of the first row, since beam search only ever swaps it for a row with the same prompt.
        return full[-1].values[0, :, self._column] if full else torch.empty(0)

    def _read_versions(self) -> list[tuple[int, int]]:
        tensors = [x for layer in self._layers for x in (layer.keys, layer.values) if x is not None]
        return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]

    def close(self) -> None:
        """Called once `generate` has returned."""
        self._versions = self._read_versions()

    def check(self, lengths: set[int]) -> tuple[Tensor, InputError]:
        """Raises if the host can tell that the cache has changed.

        Otherwise returns whether the device finds it intact, which is not waited for, and the error if it does not.
        """
        error = InputError("the cache has changed since generate() returned: call answers() before reusing it")
        length = self._layers[0].get_seq_length()
        if self._versions not in (None, self._read_versions()) or not (torch.is_tensor(length) or length in lengths):
            raise error
        intact = torch.isclose(self._read_witness(), self._witness, rtol=1e-2, atol=1e-2, equal_nan=True).all()
        if torch.is_tensor(length):  # A static cache counts on the device.
            intact = intact.to(length.device) & torch.stack([length == own for own in lengths]).any()
        return intact, error
