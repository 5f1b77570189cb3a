"""Compiles every Triton kernel that a model's requests can need, so that none of them waits for the compiler.

A kernel has a variant for each size of tile and each set of optional arguments, and compiling one takes seconds. The
tile depends on the numbers of sequences and rows, and never on the number of keys. So we call each op on zeros, for a
ladder of sizes that goes up to where the chip is full. Triton compiles a variant when it first meets it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.cache import KeyCache
from uqkernels.engine.rows import Rows
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.backend import TAP, Call, has_kernels
from uqkernels.hf.loop.examining import loop_knows
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.passes.head import plain_head
from uqkernels.ops import _dispatch, flash
from uqkernels.ops._options import AttentionOptions

_FULL_CHIP = 1 << 16  # rows times heads. That is two of the largest tiles for each of 256 multiprocessors.


def _ladder(most: int) -> Iterator[int]:
    """1, 2, 3 and so on to `most`, each at most a quarter above the last, so that no size of tile is passed over."""
    count = 1
    while count < most:
        yield count
        count += max(1, count // 4)
    yield most


@dataclass(frozen=True)
class _Layer:
    """What selects the kernels of a layer's attention. A window's width does not, so any window is given as 1."""

    heads: int
    kv_heads: int
    size: int
    window: int | None
    softcap: float | None
    has_sinks: bool
    like: Tensor = field(compare=False)  # has the dtype and the device

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.like.new_zeros(shape, dtype=dtype)

    @property
    def options(self) -> dict[str, Any]:
        sinks = self.zeros(self.heads, dtype=torch.float32) if self.has_sinks else None
        return {"scale": 1.0, "window": self.window, "softcap": self.softcap, "sinks": sinks}

    def attention(self, batch: int, rows: int, masked: bool, mass_axes: tuple[int, ...] | None = None) -> None:
        """`mass_axes` are those of the mass between the sequences and the keys."""
        q, k = self.zeros(batch, self.heads, rows, self.size), self.zeros(batch, self.kv_heads, rows + 1, self.size)
        options = self.options
        options["key_mask"] = ~self.zeros(batch, rows + 1, dtype=torch.bool) if masked else None
        options["mass"] = None if mass_axes is None else self.zeros(batch, *mass_axes, rows + 1, dtype=torch.float32)
        ours = mass_axes is not None or flash.unsupported("attention", q, k, k, AttentionOptions(**options))
        if ours or (batch == 1 and flash.provider() == "flash-attn-4"):  # That one is compiled at first use too.
            ops.attention(q, k, k, **options)

    def pages(self) -> Tensor:
        """One slot, with the strides of the loop's cache."""
        cache, k = KeyCache(), self.zeros(self.kv_heads, 1, self.size)
        cache.store(0, self.zeros(1, dtype=torch.int64), k, k)
        return cache.pages(0)[0]

    def step(self, batch: int, mass_axes: tuple[int, ...] | None) -> None:
        q, indices, pages = self.zeros(batch, self.heads, self.size), self.zeros(batch, dtype=torch.int32), self.pages()
        mass = None if mass_axes is None else self.zeros(batch, *mass_axes, 1, dtype=torch.float32)
        Rows(indices, indices[:, None], indices).attend(q, q, q, (pages, pages), mass, **self.options)

    def packed_attention(self, segments: int, each: int, keys: int = 1, paged: bool = False) -> None:
        rows, ones = segments * each, 1 + self.zeros(segments, dtype=torch.int32)
        q, k = self.zeros(rows, self.heads, self.size), self.zeros(rows, self.kv_heads, self.size)
        cache = self.pages() if paged else self.zeros(1, self.kv_heads, keys, self.size)
        starts = torch.arange(segments + 1, device=q.device).int()
        ops.packed_attention(
            q, k, k, cache, cache, row_starts=starts * each, sequence=ones - 1, prefix_len=ones * keys, max_rows=each,
            key_mask=~self.zeros(segments, keys, dtype=torch.bool), row_mask=~self.zeros(rows, dtype=torch.bool),
            positions=self.zeros(rows, dtype=torch.int32), mass=self.zeros(1, keys, dtype=torch.float32),
            mass_rows=starts[None, :2], block_table=starts[None, :1] if paged else None, **self.options,
        )  # fmt: skip


class _LayerTap:
    """Collects the kinds of layer that reach our kernels."""

    def __init__(self) -> None:
        self.layers: set[_Layer] = set()

    def attend(self, call: Call) -> Tensor:
        (_, heads, _, size), mask = call.q.shape, call.mask
        if call.layer is not None and isinstance(mask, Mask) and mask.causal:
            window, sinks = None if mask.window is None else 1, call.sinks is not None
            self.layers.add(_Layer(heads, call.k.shape[1], size, window, call.softcap, sinks, call.q.new_empty(0)))
        return call.run()


def _compile_attention(layer: _Layer, max_batch: int, recurrent: bool, on_the_loop: bool) -> None:
    most_rows, masses = math.ceil(_FULL_CHIP / layer.heads), ((), (layer.heads,))
    for batch, masked in itertools.product(_ladder(max_batch), (False, True)):
        for mass_axes in (None, *masses) if on_the_loop else masses:
            layer.step(batch, mass_axes) if on_the_loop else layer.attention(batch, 1, masked, mass_axes)
        # A longer prefill is cut to each sequence's own slots, and so has no mask.
        for rows in _ladder(flash.FEWEST_ROWS - 1 if masked else math.ceil(most_rows / batch)):
            layer.attention(batch, rows, masked)
    for count in _ladder(most_rows):
        layer.packed_attention(1, count, paged=on_the_loop)
        layer.packed_attention(min(count, 1024), 1, paged=on_the_loop)
        if recurrent:  # Its side passes read no cached key, and get their mass from `attention`.
            layer.packed_attention(1, count, keys=0)
            for mass_axes in masses:
                layer.attention(1, count, True, mass_axes)


def _compile_head(anatomy: Anatomy, logits: Tensor) -> None:
    head = plain_head(anatomy)
    for rows in (1, 64, 1024):
        targets = torch.zeros(rows, dtype=torch.int64, device=logits.device)
        ops.token_stats(logits.expand(rows, -1), targets)
        if head is not None:
            ops.linear_token_stats(head.weight.new_zeros(rows, head.in_features), head.weight, targets, bias=head.bias)


@torch.no_grad()
def compile_kernels(anatomy: Anatomy, inputs: Mapping[str, Any], max_batch: int) -> None:
    """For generating and scoring up to `max_batch` answers at once. `inputs` is any prompt."""
    device = anatomy.model.device
    if _dispatch.is_gpu(device) and has_kernels(device):
        tap = _LayerTap()
        logits = anatomy.model(**inputs, use_cache=False, **{TAP: tap}).logits
        _compile_head(anatomy, logits[0, -1])
        on_the_loop = loop_knows(anatomy) and not Alterations(anatomy).possible
        ops.topk_mask(mass := logits.new_zeros(2, 16, dtype=torch.float32), mass > 0, 0.5)
        for layer in tap.layers:
            _compile_attention(layer, max_batch, anatomy.recurrent, on_the_loop)
