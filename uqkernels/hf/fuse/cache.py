"""Appending to transformers' `DynamicCache` in place. By itself it copies every key and value at every step.

A layer's `keys` and `values` become views of the first slots of longer buffers. Only slots beyond every view that
was handed out are written, so whoever holds an earlier tensor, or a copy of the cache, never sees it change.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from transformers import cache_utils

_LEAST_ROOM = 64  # slots. A buffer also grows by an eighth, so that the copying stays linear in the length


class _Buffers(NamedTuple):
    shape: tuple[int, int, int, int]
    # The latest views. A layer that holds others was cropped or reordered since, and gets new buffers. The references
    # are weak, so that the old buffers are freed at that moment.
    keys: weakref.ref[Tensor]
    values: weakref.ref[Tensor]
    places: tuple[int, int]  # their addresses, which change if someone sets their `data`

    def hold(self, keys: Tensor, values: Tensor) -> bool:
        return self.keys() is keys and self.values() is values and self.places == (keys.data_ptr(), values.data_ptr())


_BUFFERS: weakref.WeakKeyDictionary[Any, _Buffers] = weakref.WeakKeyDictionary()


def is_known(cache: Any, index: int) -> bool:
    """Whether its `update` needs only keys and values. Others, such as a paged one, also read the layer's keywords."""
    if type(cache).update is not cache_utils.Cache.update or "update" in vars(cache):
        return False
    if index >= len(cache.layers):
        return cache.layer_class_to_replicate is cache_utils.DynamicLayer
    layer = cache.layers[index]
    return type(layer).update.__module__.startswith(("transformers.", "uqkernels.")) and "update" not in vars(layer)


def _is_plain(cache: Any, index: int) -> bool:
    return not cache.offloading and index < len(cache.layers) and type(cache.layers[index]) is cache_utils.DynamicLayer


def extend(cache: Any, index: int, q: Tensor, kv_heads: int) -> tuple[Tensor, Tensor] | None:
    """Lengthen layer `index` by a slot for each row of `q` [B, H, T, D], and return its keys and values.

    The caller must fill the new slots. The result is None for a known cache whose `update` has to be called.
    """
    if not _is_plain(cache, index):
        return None
    layer, (batch, _, rows, size) = cache.layers[index], q.shape
    filled = layer.get_seq_length()
    length, old = filled + rows, (layer.keys, layer.values)
    held = _BUFFERS.get(layer)
    if filled and held is not None and held.hold(*old) and _has_room(held, q, kv_heads, length):
        shape, buffers = held.shape, old
    else:
        wanted = ((batch, kv_heads, filled, size), q.dtype, q.device)
        if filled and any((x.shape, x.dtype, x.device) != wanted for x in old):
            return None
        shape = (batch, kv_heads, length + max(_LEAST_ROOM, length // 8), size)
        buffers = q.new_empty(shape), q.new_empty(shape)
        if not layer.is_initialized:
            layer.lazy_initialization(*buffers)
        for buffer, x in zip(buffers, old, strict=True) if filled else ():
            buffer[:, :, :filled] = x
    view = (batch, kv_heads, length, size), (kv_heads * shape[2] * size, shape[2] * size, size, 1)
    layer.keys, layer.values = keys, values = buffers[0].as_strided(*view), buffers[1].as_strided(*view)
    _BUFFERS[layer] = _Buffers(shape, weakref.ref(keys), weakref.ref(values), (keys.data_ptr(), values.data_ptr()))
    return keys, values


def _has_room(held: _Buffers, q: Tensor, kv_heads: int, length: int) -> bool:
    batch, heads, slots, size = held.shape
    return (batch, heads, size) == (q.shape[0], kv_heads, q.shape[3]) and length <= slots
