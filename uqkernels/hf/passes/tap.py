"""The attention of a side pass: each layer's call goes to `ops.packed_attention`, with that layer's cached keys."""

import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.cache import CachedBatch, block_table
from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.engine.transfers import to_device
from uqkernels.hf.backend import TAP, Call, has_kernels
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes.linear import Products
from uqkernels.ops import _dispatch
from uqkernels.ops._options import PackedOptions
from uqkernels.ops.operators.packed_attention import packed_sdpa


class NothingLeftToCompute(Exception):
    """Ends a pass that wants only attention, after the last layer that it wants it from."""


def _runs(packed: PackedSegments) -> list[tuple[int, range]]:
    """The rows of each run of segments that continue one sequence, with that sequence."""
    runs, first = [], 0
    for sequence, segments in itertools.groupby(packed.segments, lambda segment: segment.sequence):
        runs.append((sequence, range(first, first := first + sum(map(len, segments)))))
    return runs


class PassTap:
    """After the pass, `gathered_mass` has the attention that the segments asked for."""

    def __init__(
        self,
        anatomy: Anatomy,
        prompt: RecordedPrompt,
        packed: PackedSegments,
        options: PassOptions,
        inputs: dict[str, Any],
        products: Products,
        slots: Tensor | None = None,
    ) -> None:
        """With `slots`, each row's keys are kept there, in the loop's cache."""
        self.inputs, self._slots, self._table = inputs, slots, None
        if isinstance(prompt.cache, CachedBatch):
            self._table = to_device(block_table(prompt.cache.sequences, packed.keys), packed.device)
        self._prompt, self._packed, self._options, self._products = prompt, packed, options, products
        self._anatomy, self._last_layer = anatomy, anatomy.depth - 1
        self._elsewhere: dict[torch.device, PassTap] = {}  # for the layers that are on other devices
        self._read_rows = torch.cat([packed.predicting, packed.state_rows])
        self._positions = packed.row_column.int()
        heads = (len(options.mass_layers), anatomy.text_config.num_attention_heads) if options.mass_by_head else ()
        self._recomputes_prompt = prompt.layouts[0].recurrent and not packed.keys
        columns = max(packed.segments[0].columns) + 1 if self._recomputes_prompt else packed.keys
        self.mass = torch.zeros((len(packed.mass_rows), *heads, columns), dtype=torch.float32, device=packed.device)
        without_kernels = _dispatch.is_gpu(packed.device) and not has_kernels(packed.device)
        self._runs = _runs(packed) if without_kernels and self._table is None else None
        layouts = prompt.layouts
        self._in_blocks = [
            index
            for index, own in enumerate(packed.segments)
            if own.recomputed and any(own.recomputed[0] < block.stop for block in layouts[own.sequence].blocks)
        ]

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """When the pass goes through the outer model, what that hands to its decoder is replaced."""
        states = kwargs.get("output_hidden_states") or self.inputs.get("output_hidden_states", False)
        return (), {**self.inputs, "output_hidden_states": states, TAP: self}

    def gathered_mass(self) -> Tensor:
        return sum((tap.mass.to(self.mass.device) for tap in self._elsewhere.values()), self.mass)

    def attend(self, call: Call) -> Tensor:
        assert call.layer is not None  # checked at the prefill
        tap, device = self, call.q.device
        if device != self.mass.device:
            if device not in self._elsewhere:
                packed = PackedSegments(self._packed.segments, device)
                shared = (self._options, self.inputs, Products())
                self._elsewhere[device] = type(self)(self._anatomy, self._prompt, packed, *shared)
            tap = self._elsewhere[device]
        if self._slots is not None and call.layer not in self._prompt.shared_keys:
            self._prompt.cache.keys.store(call.layer, self._slots, call.k[0], call.v[0])
        out = tap._attend(call, call.layer)
        if (
            self._slots is None
            and not len(self._read_rows)
            and call.layer == max(self._options.mass_layers, default=call.layer)
        ):
            raise NothingLeftToCompute
        return out

    def _mass_of(self, layer: int) -> Tensor | None:
        layers = self._options.mass_layers
        if layer not in layers or not self.mass.numel():
            return None
        return self.mass[:, layers.index(layer)] if self._options.mass_by_head else self.mass

    def _attend(self, call: Call, layer: int) -> Tensor:
        packed, pattern = self._packed, self._prompt.masks[layer]
        keys, values, first = self._prompt.cached(layer, packed.keys)
        # A layer that shares keys may be on another device than they are.
        if keys.device != call.q.device:
            keys, values = keys.to(call.q.device), values.to(call.q.device)
        if not call.q.dtype == keys.dtype == values.dtype:  # under autocast, which the backend treats in the same way
            keys, q, k, v = (x.to(values.dtype) for x in (keys, call.q, call.k, call.v))
            call = replace(call, q=q, k=k, v=v)
        mass = self._mass_of(layer)
        mass = None if mass is None else mass[..., first:]
        if mass is not None and self._recomputes_prompt:
            self._add_own_mass(call, pattern, mass)
            mass = None
        q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
        options: dict[str, Any] = dict(
            row_starts=packed.row_starts, sequence=packed.sequence, max_rows=packed.max_rows,
            prefix_len=packed.prefix_len - first if first else packed.prefix_len,
            key_mask=packed.key_mask[:, first:] if first and packed.key_mask is not None else packed.key_mask,
            row_mask=packed.row_mask, positions=self._positions - first if first else self._positions,
            scale=call.scale, window=pattern.window, softcap=call.softcap, sinks=call.sinks,
            mass=mass, mass_rows=None if mass is None else packed.mass_rows, block_table=self._table,
        )  # fmt: skip
        if self._runs is not None and mass is None and call.softcap is None and call.sinks is None:
            out = packed_sdpa(q, k, v, keys, values, PackedOptions(**options), self._runs)
        else:
            out = ops.packed_attention(q, k, v, keys, values, **options)
        out = out.transpose(0, 1)[None]
        for index in self._in_blocks if pattern.blocks is not None else ():
            rows = slice(*packed.starts[index : index + 2])
            out[:, :, rows] = self._attend_both_ways(call, index, pattern, keys, values)
        if layer == self._last_layer:  # nothing after the last attention mixes rows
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

    def _attend(self, call: Call, layer: int) -> Tensor:
        (segment,), pattern = self._packed.segments, self._prompt.masks.get(layer)
        if call.k.shape[2] != len(segment):
            raise self._anatomy.refuse("attention that does not have one key for each token")
        if pattern is not None and pattern.blocks is not None:  # these come from outside the decoder
            call = replace(call, mask=self._mask_with_blocks(segment, pattern))
        if (mass := self._mass_of(layer)) is not None:
            for line, rows in zip(mass[..., segment.columns[0] :], segment.mass_rows, strict=True):
                by_head = call.received(rows)
                line += by_head if self._options.mass_by_head else by_head.sum(0)
        return call.run()
