"""The attention of a side pass: each layer's call goes to `ops.packed_attention`, with that layer's cached keys."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engine.cache import CachedBatch, block_table
from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.rows import Rows
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.engine.transfers import to_device
from uqkernels.hf.backend import Call, has_kernels
from uqkernels.hf.fuse.linear import Products
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes.rows_tap import RowsTap, attend_rows
from uqkernels.ops import _dispatch
from uqkernels.ops._options import PackedOptions
from uqkernels.ops.operators.packed_attention import packed_sdpa


def _runs(packed: PackedSegments) -> list[tuple[int, range]]:
    """The rows of each run of segments that continue one sequence, with that sequence."""
    runs, first = [], 0
    for sequence, segments in itertools.groupby(packed.segments, lambda segment: segment.sequence):
        runs.append((sequence, range(first, first := first + sum(map(len, segments)))))
    return runs


class PassTap(RowsTap):
    """For any cache and any device, but not for a CUDA graph. After the pass, `gathered_mass` has the mass."""

    def __init__(
        self,
        anatomy: Anatomy,
        prompt: RecordedPrompt,
        packed: PackedSegments,
        options: PassOptions,
        inputs: Mapping[str, Any],
        products: Products,
        slots: Tensor | None = None,
    ) -> None:
        """With `slots`, each row's keys are kept there, in the loop's cache."""
        self._table, self._prompt, self._packed, self._options, self._products = None, prompt, packed, options, products
        if isinstance(prompt.cache, CachedBatch):
            self._table = to_device(block_table(prompt.cache.sequences, packed.keys), packed.device)
        self._elsewhere: dict[torch.device, PassTap] = {}  # for the layers that are on other devices
        self._read_rows = torch.cat([packed.predicting, packed.state_rows])
        self._recomputes_prompt = prompt.layouts[0].recurrent and not packed.keys
        columns = max(packed.segments[0].columns) + 1 if self._recomputes_prompt else packed.keys
        rows = Rows.of(packed, self._read_rows[:0] if slots is None else slots, self._table)
        self.mass, masses = rows.masses(options, anatomy.depth, anatomy.heads, columns)
        only_mass = slots is None and not len(self._read_rows)
        stop_after = max(options.mass_layers or anatomy.attention_layers[:1]) if only_mass else None
        super().__init__(anatomy, inputs, None if slots is None else prompt.cache.keys, rows, masses, (), stop_after)
        without_kernels = _dispatch.is_gpu(packed.device) and not has_kernels(packed.device)
        self._runs = _runs(packed) if without_kernels and self._table is None else None
        layouts = prompt.layouts
        self._in_blocks = [
            index
            for index, own in enumerate(packed.segments)
            if own.recomputed and any(own.recomputed[0] < block.stop for block in layouts[own.sequence].blocks)
        ]

    def gathered_mass(self) -> Tensor:
        return sum((tap.mass.to(self.mass.device) for tap in self._elsewhere.values()), self.mass)

    def _attend(self, call: Call, layer: int) -> Tensor:
        if (device := call.q.device) == self.mass.device:
            return self._attend_here(call, layer)
        if device not in self._elsewhere:
            packed, shared = PackedSegments(self._packed.segments, device), (self._options, self.inputs, Products())
            self._elsewhere[device] = type(self)(self._anatomy, self._prompt, packed, *shared)
        return self._elsewhere[device]._attend_here(call, layer)

    def _attend_here(self, call: Call, layer: int) -> Tensor:
        packed, pattern = self._packed, self._prompt.masks[layer]
        keys, values, first = self._prompt.cached(layer, packed.keys)
        # A layer that shares keys may be on another device than they are.
        if keys.device != call.q.device:
            keys, values = keys.to(call.q.device), values.to(call.q.device)
        if not call.q.dtype == keys.dtype == values.dtype:  # under autocast, which the backend treats in the same way
            keys, q, k, v = (x.to(values.dtype) for x in (keys, call.q, call.k, call.v))
            call = replace(call, q=q, k=k, v=v)
        mass = self._masses[layer]
        mass = None if mass is None else mass[..., first:]
        if mass is not None and self._recomputes_prompt:
            self._add_own_mass(call, pattern, mass)
            mass = None
        rows = self._rows
        if first:  # a sliding window has dropped the keys before that column
            key_mask = None if rows.key_mask is None else rows.key_mask[:, first:]
            rows = rows._replace(
                lengths=rows.lengths - first, key_mask=key_mask, positions=(packed.row_column - first).int()
            )
        if self._runs is not None and mass is None and call.softcap is None and call.sinks is None:
            q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
            options = PackedOptions(call.scale, window=pattern.window, **rows.packed())
            out = packed_sdpa(q, k, v, keys, values, options, self._runs).transpose(0, 1)[None]
        else:
            out = attend_rows(call, rows, (keys, values), mass, pattern.window)
        for index in self._in_blocks if pattern.blocks is not None else ():
            out[:, :, slice(*packed.starts[index : index + 2])] = self._attend_both_ways(
                call, index, pattern, keys, values
            )
        if layer == self._anatomy.depth - 1:  # nothing after the last attention mixes rows
            self._products.compute_only(self._read_rows, packed.rows)
        return out

    def _add_own_mass(self, call: Call, pattern: Mask, mass: Tensor) -> None:
        """A recurrent model's segment has no prefix: the prompt's keys are among its own, in consecutive columns."""
        packed, (segment,) = self._packed, self._packed.segments
        key_mask = None if packed.row_mask is None else packed.row_mask[None]
        for line, rows in zip(mass[..., segment.columns[0] :], segment.mass_rows, strict=True):
            shape, seen = (1, 1, len(rows), rows.stop), slice(rows.stop)
            mask = Mask(shape, call.q.dtype, call.q.device, window=pattern.window)
            mask = mask if key_mask is None else replace(mask, key_mask=key_mask[:, seen])
            own = replace(
                call, q=call.q[:, :, rows.start : rows.stop], k=call.k[:, :, seen], v=call.v[:, :, seen], mask=mask
            )
            own.run(line[None, ..., seen])

    def _attend_both_ways(self, call: Call, index: int, pattern: Mask, keys: Tensor, values: Tensor) -> Tensor:
        """One segment whose rows lie in a block that sees ahead. The kernel is causal, so this copies its keys."""
        segment, rows = self._packed.segments[index], slice(*self._packed.starts[index : index + 2])

        def prefix(cached: Tensor) -> Tensor:
            if self._table is None:
                return cached[segment.sequence, None, :, : segment.prefix]
            slots = self._table[segment.sequence, : segment.prefix, None, None, None]
            return cached.index_select(0, slots.flatten().clamp(min=0)).where(slots >= 0, 0).permute(1, 2, 0, 3)

        k, v = (torch.cat([prefix(x), own[:, :, rows]], dim=2) for x, own in ((keys, call.k), (values, call.v)))
        return replace(call, q=call.q[:, :, rows], k=k, v=v, mask=self._mask_with_blocks(segment, pattern)).run()

    def _mask_with_blocks(self, segment: Segment, pattern: Mask) -> Mask:
        """For the keys of `segment`'s prefix, followed by those of its rows."""
        assert pattern.blocks is not None
        columns = [*range(segment.prefix), *segment.columns]
        positions = self._packed.tensor(columns)
        blocks = pattern.blocks[segment.sequence, : segment.start].to(positions.device)
        blocks = F.pad(blocks, (0, len(segment.tokens)), value=-1)
        return replace(
            pattern,
            device=positions.device,
            shape=(1, 1, len(segment), len(columns)),
            key_mask=self._packed.tensor((column not in segment.hidden for column in columns), torch.bool)[None],
            kv_len=None,
            positions=positions[None],
            blocks=blocks[positions][None],
        )


class WholeSequenceTap(PassTap):
    """For one segment from the prompt's first token on. Attention is whatever the model asks for, with no cache."""

    def _attend_here(self, call: Call, layer: int) -> Tensor:
        (segment,), pattern = self._packed.segments, self._prompt.masks.get(layer)
        if call.k.shape[2] != len(segment):
            raise self._anatomy.refuse("attention that does not have one key for each token")
        if pattern is not None and pattern.blocks is not None:  # these come from outside the decoder
            call = replace(call, mask=self._mask_with_blocks(segment, pattern))
        if (mass := self._masses[layer]) is not None:
            for line, rows in zip(mass[..., segment.columns[0] :], segment.mass_rows, strict=True):
                by_head = call.received(rows)
                line += by_head if self._options.mass_by_head else by_head.sum(0)
        return call.run()
