"""One copy of a prompt's keys, shared by all the branches (such as beams) that continue it.

A branch's attention has two parts, merged by their log-sum-exps:

- the prompt: every branch's rows are folded into one call, so its keys are read once a step;
- the branch's own tokens, in pages of one token. Reordering beams permutes a table and copies no key.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nan
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from uqkernels import ops
from uqkernels.hf.backend import Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.observe.prompt import PrefillTap


def halves(cache: Any) -> tuple[Any, Any]:
    """The self-attention cache, and the cross-attention one or None."""
    return getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)


def holds_only_keys(cache: Any) -> bool:
    """False where a layer has a recurrent state, or stores its keys in a form of its own."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in halves(cache)[0].layers)


def _merge(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    """Attention over two sets of keys together, from the output and the log-sum-exp over each."""
    (out, lse), (other, other_lse) = first, second
    share = torch.sigmoid(other_lse - lse).nan_to_num()  # a row that sees no key has zeros in both
    return torch.lerp(out.float(), other.float(), share[..., None]).to(out.dtype)


class Probe(PrefillTap):
    """A tap for the prefill. It finds out whether the decoder's attention is of a kind that we can share."""

    def __init__(self) -> None:
        super().__init__()
        self.key_masks: dict[int, Tensor | None] = {}  # by the address of a layer's keys
        self._windows: list[int] = []
        self._plain = True

    def attend(self, call: Call) -> Tensor:
        if call.layer is not None:  # otherwise the vision tower
            if isinstance(call.mask, Mask) and call.obstacle() is None:
                self.key_masks[call.k.data_ptr()] = call.mask.key_mask
                self._windows += [call.mask.window] if call.mask.window else []
            else:
                self._plain = False
        return super().attend(call)

    def forget_prefill(self) -> None:
        """Let go of the decoder's inputs and of each layer's keys."""
        super().__init__()

    def can_share(self, cache: Any, prompt_length: int, steps: int) -> bool:
        own, cross = halves(cache)
        if not (self._plain and self.key_masks and holds_only_keys(cache)):
            return False
        layers = [*own.layers, *(cross.layers if cross is not None else ())]
        return (
            # Every call read the cache's own tensors, and every layer made such a call.
            all(layer.keys is not None for layer in layers)
            and {layer.keys.data_ptr() for layer in layers} == self.key_masks.keys()
            and all(layer.keys.shape[2] == prompt_length for layer in own.layers)
            # Folded rows have no positions, so a sliding window must not reach its end.
            and all(prompt_length + steps <= window for window in self._windows)
        )


class _BranchLayer(DynamicLayer):
    """Stores the branches' keys in pages, and hands the model a stand-in that only the tap can read."""

    def __init__(self, prompt: Any, rows: int, steps: int) -> None:
        super().__init__()
        _, heads, self._length, size = prompt.keys.shape
        self.prompt = prompt
        self.pages = prompt.keys.new_empty(2, steps, rows, heads, size)
        self.marker = prompt.keys.new_full((), nan)
        self.is_initialized, self.is_sliding = True, prompt.is_sliding
        self._filled = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows, heads, count, size = keys.shape
        for pages, new in zip(self.pages, (keys, values), strict=True):
            pages[self._filled : self._filled + count] = new.permute(2, 0, 1, 3)
        self._filled += count
        stand_in = self.marker.expand(rows, heads, self.get_seq_length(), size)
        return stand_in, stand_in

    def get_seq_length(self) -> int:
        return self._length + self._filled


class SharedCache:
    """`cache` is for the model, and this object is its tap. Row `b * count + i` is prompt b's branch i."""

    def __init__(self, prompt_cache: Any, probe: Probe, rows: int, steps: int) -> None:
        own, cross = halves(prompt_cache)
        branches = copy.copy(own)
        branches.layers = [_BranchLayer(layer, rows, steps) for layer in own.layers]
        self.cache = branches
        if cross is not None:
            self.cache = copy.copy(prompt_cache)
            self.cache.self_attention_cache = branches
        self._key_masks = probe.key_masks
        self._layers = {layer.marker.data_ptr(): layer for layer in branches.layers}
        # Token t of row r is first written to page `t * rows + r`.
        pages = torch.arange(steps * rows, dtype=torch.int32, device=own.layers[0].keys.device)
        self._table = pages.view(steps, rows).T.contiguous()
        self._filled = 0

    def reserve(self, count: int) -> None:
        self._filled += count

    def reorder(self, parents: Tensor) -> None:
        filled = self._table[:, : self._filled]
        filled.copy_(filled[parents.to(filled.device)])

    def nbytes(self) -> int:
        return self._table.nbytes + sum(layer.pages.nbytes for layer in self._layers.values())

    def attend(self, call: Call) -> Tensor:
        layer = self._layers.get(call.k.data_ptr())
        if layer is None:  # cross-attention, which has no part of its own
            return self._over_prompt(call, call.k, call.v)[0]
        shared = self._over_prompt(call, layer.prompt.keys, layer.prompt.values)
        k, v = layer.pages.flatten(1, 2).unsqueeze(2)
        own = ops.attention(
            call.q, k, v, block_table=self._table[:, : self._filled].to(k.device),
            scale=call.scale, softcap=call.softcap, return_lse=True,
        )  # fmt: skip
        return _merge(own, shared)

    def _over_prompt(self, call: Call, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """q [B * count, H, Q, D] against k and v [B, Hkv, P, D]. Any sinks are counted here, once."""
        rows, heads, count, size = call.q.shape
        q = call.q.transpose(1, 2).reshape(len(k), -1, heads, size).transpose(1, 2)
        out, lse = ops.attention(
            q, k, v, key_mask=self._key_masks[k.data_ptr()], causal=False,
            scale=call.scale, softcap=call.softcap, sinks=call.sinks, return_lse=True,
        )  # fmt: skip
        out = out.transpose(1, 2).reshape(rows, count, heads, size)
        return out.transpose(1, 2), lse.transpose(1, 2).reshape(rows, count, heads).transpose(1, 2)
