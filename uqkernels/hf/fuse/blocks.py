"""The fused blocks: a linear layer, and a whole transformer layer in four products and its attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from uqkernels import ops
from uqkernels.hf.backend import NAME
from uqkernels.hf.fuse import cache as caches
from uqkernels.hf.fuse.linear import READ_ROWS
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.ops import cpu_layers

IMPLEMENTATION = "_attn_implementation_internal"


@dataclass(frozen=True)
class Arguments:
    """What a layer does with its arguments, as seen when it ran its own `forward`."""

    positional: tuple[str, ...]  # its parameters after the hidden states
    unknown: frozenset[str]  # those that the fused layer does not honour
    passed_on: frozenset[str]  # the named ones that reach the attention function
    named: frozenset[str]
    passes_others: bool  # whether keywords that it does not name reach that function too
    constants: dict[str, Any]  # what it adds to them, such as `scaling`


@dataclass(frozen=True)
class FusedLayer:
    """A layer that normalises before its attention and before its MLP, and adds each one's result to its input."""

    attention: Any  # the layer's own module, which attention functions take as their first argument
    settings: dict[str, Any]  # `vars` of its config, where an attribute takes microseconds to read
    arguments: Arguments
    heads: int
    kv_heads: int
    head_size: int
    rotary: bool  # a decoder's layer, which rotates its queries and keys and may have a cache
    q_norm: cpu_layers.Norm
    k_norm: cpu_layers.Norm
    project: cpu_layers.BoundLinear  # the first norm, and queries, keys and values
    mix: cpu_layers.BoundLinear  # the output projection
    expand: cpu_layers.BoundLinear  # the second norm, the MLP's first half and its activation
    contract: cpu_layers.BoundLinear

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        implementation = self.settings.get(IMPLEMENTATION)
        # Eager attention is how users ask for the model's own arithmetic, and for its attention weights.
        if implementation in (None, "eager") or len(args) > len(self.arguments.positional):
            return None
        kwargs.update(zip(self.arguments.positional, args, strict=False))
        if not self._suits(x, kwargs):
            return None
        batch, length, width = x.shape
        rows = x.reshape(-1, width)
        q, k, v = self._heads(self.project(rows), batch, length, kwargs)
        attended = self._attend(implementation, q, k, v, kwargs).reshape(batch * length, self.heads * self.head_size)
        read = READ_ROWS.get()
        if read is None or (batch, length) != (1, read[1]) or not self.rotary:
            return self._finish(attended, rows).view(x.shape)
        return torch.zeros_like(x).index_copy_(1, read[0], self._finish(attended[read[0]], rows[read[0]])[None])

    def _suits(self, x: Tensor, given: dict[str, Any]) -> bool:
        if x.dim() != 3 or x.shape[2] != self.contract.width or not x.numel():
            return False
        if any(given[name] is not None and given[name] is not False for name in self.arguments.unknown & given.keys()):
            return False
        if not self.rotary:
            return True
        if (cache := given.get(CACHE)) is not None and not caches.is_known(cache, self.attention.layer_idx):
            return False
        rotation, (batch, length, _) = given.get("position_embeddings"), x.shape
        shapes = ((1, length, self.head_size), (batch, length, self.head_size))
        return (
            type(rotation) is tuple
            and len(rotation) == 2
            and all(type(t) is Tensor and t.dtype is x.dtype and t.is_cpu and t.shape in shapes for t in rotation)
            and rotation[0].shape == rotation[1].shape
        )

    def _heads(self, projected: Tensor, batch: int, length: int, given: dict[str, Any]) -> tuple[Tensor, ...]:
        """Queries [B, H, T, D], and keys and values [B, Hkv, N, D], those of the cache included."""
        size, kv_heads = self.head_size, self.kv_heads
        if not self.rotary:
            heads = projected.view(batch, length, -1, size).transpose(1, 2)
            return heads.split_with_sizes([self.heads, kv_heads, kv_heads], dim=1)
        q, cache = projected.new_empty((batch, self.heads, length, size)), given.get(CACHE)
        in_cache = None if cache is None else caches.extend(cache, self.attention.layer_idx, q, kv_heads)
        k, v = in_cache or (q.new_empty((batch, kv_heads, length, size)) for _ in range(2))
        cos, sin = given["position_embeddings"]
        cpu_layers.split_heads(projected, cos.contiguous(), sin.contiguous(), self.q_norm, self.k_norm, q, k, v)
        if cache is not None and in_cache is None:
            k, v = cache.update(k, v, self.attention.layer_idx)
        return q, k, v

    def _attend(self, implementation: str, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
        """[B, T, H, D], from the attention function that the model is set to."""
        known, mask = self.arguments, given.get("attention_mask")
        options = {
            name: value
            for name, value in given.items()
            if name in known.passed_on or (known.passes_others and name not in known.named)
        }
        options.update(known.constants)
        if mask is None and implementation in (NAME, "sdpa") and not self.rotary and self._sees_all(options):
            return ops.attention(q, k, v, causal=False, scale=options.get("scaling")).transpose(1, 2)
        function: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS[implementation]
        out = function(self.attention, q, k, v, mask, **options)[0]
        if out.dtype is not q.dtype or not out.is_cpu:
            raise TypeError(f"the {implementation} attention function gave {out.dtype} on {out.device}")
        return out

    def _sees_all(self, options: dict[str, Any]) -> bool:
        """Whether this is plain attention of every row to every key, as in a vision tower."""
        causal = options.get("is_causal")
        causal = getattr(self.attention, "is_causal", True) if causal is None else causal
        plain = {"scaling", "dropout", "is_causal", "output_attentions", "output_hidden_states", "return_dict"}
        return not causal and options.keys() <= plain and not options.get("dropout")

    def _finish(self, attended: Tensor, rows: Tensor) -> Tensor:
        if not rows.numel():
            return rows
        rows = self.mix(attended, rows)
        return self.contract(self.expand(rows), rows)
