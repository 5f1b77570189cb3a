"""One layer's part of vLLM's paged KV cache, as the views that `ops.packed_attention` reads in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.transfers import to_device
from uqkernels.vllm.refusals import FP8_CACHES, refuse
from uqkernels.vllm.versions import attention_settings

_Views = tuple[Tensor, Tensor]  # keys and values, each [pages, page_size, Hkv, D]


def _side_by_side(cache: Tensor) -> _Views:
    """The GPU backends keep each token's value after its key."""
    keys, values = cache.transpose(1, 2).chunk(2, dim=-1)
    return keys, values


def _keys_transposed(cache: Tensor) -> _Views:
    """The CPU backend fills each head's part of a page with the keys, transposed, and then with the values."""
    pages, heads, size, _ = cache.shape
    keys, values = cache.view(pages, heads, 2, -1).unbind(2)
    return keys.view(pages, heads, -1, size).permute(0, 3, 1, 2), values.view(pages, heads, size, -1).transpose(1, 2)


class LayerCache:
    """The cache of one `Attention` layer, whose group of layers has blocks of `block_size` tokens.

    vLLM declares every cache as [pages, Hkv, page_size, 2 * D], whatever order its backend keeps inside. So we let
    the backend write known keys to a scratch page, and look for them.
    """

    def __init__(self, layer: Any, group: int, block_size: int) -> None:
        self.layer, self.group, shape = layer, group, layer.kv_cache.shape
        self._fp8: torch.dtype | None = None
        if layer.kv_cache_dtype in FP8_CACHES:
            self._fp8 = torch.float8_e5m2 if layer.kv_cache_dtype.endswith("e5m2") else torch.float8_e4m3fn
        layouts = (_side_by_side, _keys_transposed) if shape[1::2] == (layer.num_kv_heads, 2 * layer.head_size) else ()
        found = next(filter(self._reads_back, layouts), None)
        if found is None or block_size % shape[2]:
            backend = layer.attn_backend.get_name()
            advice = "--dtype float32 on x86" if backend == "CPU_ATTN" else "another --attention-backend"
            raise refuse(f"the layout of {backend}'s cache, which is unknown (try {advice})")
        self._layout, self.page_size = found, shape[2]
        self._pages_in_block = block_size // self.page_size
        self._viewed: tuple[Tensor, _Views] | None = None

    @property
    def variant(self) -> tuple[Any, ...]:
        """Layers that agree in this run the same compiled kernels."""
        layer, capped = self.layer, bool(attention_settings(self.layer).logits_soft_cap)
        sizes = (layer.num_heads, layer.kv_cache.shape[1:], layer.kv_cache.stride())
        return *sizes, layer.kv_cache_dtype, layer.sliding_window is None, capped, layer.has_sink

    def page_table(self, blocks: Sequence[Sequence[int]]) -> Tensor:
        """int32 [sequences, pages]. A block of the scheduler's may be several of the attention backend's pages."""
        widest, split = max(map(len, blocks)), self._pages_in_block
        padded = np.array([[*own, *[0] * (widest - len(own))] for own in blocks])
        pages = (padded[..., None] * split + np.arange(split)).reshape(len(blocks), -1)
        return to_device(pages, self.layer.kv_cache.device, torch.int32)

    def _through_scratch(self, k: Tensor, v: Tensor, layout: Callable[[Tensor], _Views]) -> _Views:
        """Lets the backend write `k` and `v`, each [T, Hkv, D], to spare pages, and reads them back by `layout`."""
        cache, rows = self.layer.kv_cache, len(k)
        shape = (math.ceil(rows / cache.shape[2]), *cache.shape[1:])
        scratch = torch.empty_permuted(shape, cache.dim_order(), dtype=cache.dtype, device=cache.device)
        self.layer.impl.do_kv_cache_update(self.layer, k, v, scratch, torch.arange(rows, device=cache.device))
        keys, values = layout(scratch if self._fp8 is None else scratch.view(self._fp8))
        return keys.flatten(0, 1)[:rows].to(k.dtype).contiguous(), values.flatten(0, 1)[:rows].to(k.dtype).contiguous()

    def _reads_back(self, layout: Callable[[Tensor], _Views]) -> bool:
        layer, cache = self.layer, self.layer.kv_cache
        if not hasattr(layer.impl, "do_kv_cache_update") or (
            layout is _keys_transposed and not cache[0].is_contiguous()
        ):
            return False
        # Small whole numbers times the scales are exact in every type of cache.
        shape = (2, cache.shape[2], layer.num_kv_heads, layer.head_size)
        known = torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(0)).to(cache.device, layer.dtype)
        key_scale, value_scale = self._scales
        stored = self._through_scratch(known[0] * key_scale, known[1] * value_scale, layout)
        return torch.equal(torch.stack(stored), known)

    @property
    def _scales(self) -> tuple[float, float]:
        return (1.0, 1.0) if self._fp8 is None else (self.layer._k_scale_float, self.layer._v_scale_float)

    def _views(self) -> _Views:
        cache = self.layer.kv_cache
        if self._viewed is None or self._viewed[0] is not cache:  # vLLM may bind another, as when it grows the cache
            self._viewed = cache, self._layout(cache if self._fp8 is None else cache.view(self._fp8))
        return self._viewed[1]

    def _as_stored(self, k: Tensor, v: Tensor) -> _Views:
        """`k` and `v` as the cache would hold them. Generation reads even the newest key from there.

        The backend must do the rounding, since some round to the nearest FP8 value and the CPU's cuts off the low bits.
        """
        return (k, v) if self._fp8 is None else self._through_scratch(k, v, self._layout)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **segments: Any) -> Tensor:
        """[T, H, D], for rows with queries [T, H, D], and keys and values [T, Hkv, D]. Nothing is written."""
        layer, (key_scale, value_scale), scale = self.layer, self._scales, self.layer.impl.scale
        settings = attention_settings(layer)
        if q.dtype != k.dtype:  # the layer has quantised the queries
            q, scale = q.to(k.dtype), scale * layer._q_scale_float
        out = ops.packed_attention(
            q, *self._as_stored(k, v), *self._views(),
            scale=scale * key_scale, window=layer.sliding_window, softcap=settings.logits_soft_cap or None,
            sinks=settings.sinks if layer.has_sink else None, **segments,
        )  # fmt: skip
        return out if value_scale == 1 else out * value_scale

    def drift(self, k: Tensor, pages: Tensor, slots: Tensor) -> Tensor:
        """[T]: how far each of the keys `k` is from the cached one at its page and slot, as a share of its length."""
        cached = self._views()[0][pages, slots].float().flatten(1)
        return (self._as_stored(k, k)[0].flatten(1) - cached).norm(dim=1) / cached.norm(dim=1)
