"""Runs decode steps and side passes against the loop's cache.

A pass goes through the fused stack if the model has one, and otherwise through the model's own layers. On a GPU either
is replayed from a CUDA graph. A graph has fixed sizes, so the pass is first padded to a bucket.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from uqkernels.engine import buckets
from uqkernels.engine.cache import NOWHERE, CachedBatch, CachedSequence, block_table
from uqkernels.engine.graphs import Graphs
from uqkernels.engine.layers import LayerCache
from uqkernels.engine.loop import Stepped
from uqkernels.engine.packing import Cores, PackedSegments
from uqkernels.engine.rows import Rows
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.engine.transfers import to_device
from uqkernels.hf import alterations
from uqkernels.hf.fuse.forward import is_suspended
from uqkernels.hf.fuse.linear import few_row_products, multiply
from uqkernels.hf.fuse.requests import same_request
from uqkernels.hf.fuse.stack import Stack
from uqkernels.hf.loop.calling import Calling
from uqkernels.hf.loop.examining import Examined, examined, loop_knows
from uqkernels.hf.loop.memory import Memory
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.embedding import embed
from uqkernels.hf.observe.prompt import DEEPSTACK, RecordedPrompt
from uqkernels.hf.passes import head
from uqkernels.hf.passes.inputs import decoder_inputs
from uqkernels.hf.passes.rows_tap import NothingLeftToCompute, RowsTap
from uqkernels.ops import _library

_STEP, _SIDE_PASS = "the decode step", "the side pass"
_MOST_CAPTURED_MASS = 256 << 20  # bytes, which a graph holds twice


class Decoded(NamedTuple):
    """What the decoder gave for a pass of T rows."""

    hidden: Tensor | None  # [T, hidden], the head's input
    mass: Tensor | None  # [lines, N], or [lines, layers, heads, N]
    states: Tensor | None  # [T, state layers, hidden]


class _Route(NamedTuple):
    """How a pass runs. With a hook anywhere, or a head that we do not know, all of these are None."""

    head: nn.Linear | None = None
    stack: Stack | None = None
    graphs: Graphs | None = None
    key: Any = None  # what the graphs depend on


class Runner:
    """An `engine.loop.Decoder`, for the prompts that a model hands to its decoder in one way."""

    def __init__(self, anatomy: Anatomy, calling: Calling, memory: Memory) -> None:
        self.anatomy, self.calling, self.memory = anatomy, calling, memory
        self.examined: Examined | None = None
        self._route, self._hooks_made = _Route(), -1

    @functools.cached_property
    def takes_steps(self) -> bool:
        """False for a model that only side passes can run on this cache, such as one on several devices."""
        return loop_knows(self.anatomy) and not alterations.Alterations(self.anatomy).possible

    def examine(self) -> _Route:
        """Look at the model again, so that no hook, adapter or moved weight is skipped."""
        self._hooks_made = RemovableHandle.next_id
        anatomy, output_layer = self.anatomy, head.plain_head(self.anatomy)
        self._route, self.examined = _Route(), None
        if alterations.is_stock(anatomy.decoder):
            self.examined = found = examined(anatomy, self.calling)
            if found.stock and output_layer is not None and not self.calling.per_token:
                places = (
                    x.data_ptr() for x in (*output_layer.parameters(), anatomy.model.get_input_embeddings().weight)
                )
                key = (self.calling.windows, repr(self.calling.settings), output_layer.weight.shape, *places)
                stack = None if is_suspended() or (_library.intercepted() and not found.on_gpu) else found.stack
                self._route = _Route(output_layer, stack, self.memory.graphs_for(found), (stack is None, *key))
        return self._route

    def _mass(self, rows: Rows, options: PassOptions) -> tuple[Tensor | None, list[Tensor | None]]:
        """Zeros for the whole mass, and each layer's place in them."""
        if not options.mass_layers:
            return None, [None] * self.anatomy.depth
        assert rows.block_table is not None
        return rows.masses(options, self.anatomy.depth, self.anatomy.heads, rows.block_table.shape[1])

    def _tap(self, inputs: Mapping[str, Any], rows: Rows, masses: Sequence[Tensor | None]) -> RowsTap:
        stop_after = len(masses) - 1 if len(masses) < self.anatomy.depth else None
        return RowsTap(self.anatomy, inputs, self.memory.cache, rows, masses, self.calling.windows, stop_after)

    def _states(self, output: Any, layers: Sequence[int]) -> list[Tensor]:
        return [self.anatomy.states(output.last_hidden_state if i == -1 else output.hidden_states[i]) for i in layers]

    def _decode(
        self,
        stack: Stack | None,
        tokens: Mapping[str, Tensor],
        positions: Tensor,
        deepstack: Sequence[Tensor],
        rows: Rows,
        options: PassOptions,
        predicts: bool,
    ) -> Decoded:
        """A pass that wants only attention stops after the last layer that it wants it from."""
        (mass, masses), cache, layers = self._mass(rows, options), self.memory.cache, options.state_layers
        if not predicts and not layers:
            masses = masses[: max(options.mass_layers) + 1]
        hidden, states = None, []
        if stack is not None:
            caches = [LayerCache(*cache.pages(i), own, self.calling.windows[i]) for i, own in enumerate(masses)]
            hidden, by_layer = stack.run(tokens["inputs_embeds"][0], positions, deepstack, rows, caches, layers)
            states = [by_layer[layer] for layer in layers]
        else:
            wanted = any(layer != -1 for layer in layers)
            tap = self._tap(self.calling.inputs(tokens, positions, deepstack, wanted), rows, masses)
            with contextlib.suppress(NothingLeftToCompute):
                output = tap.run()
                hidden, states = output.last_hidden_state[0], [x[0] for x in self._states(output, layers)]
        return Decoded(hidden if predicts else None, mass, torch.stack(states, 1) if states else None)

    def _step(self, route: _Route, options: PassOptions, tokens: Tensor, numbers: Tensor) -> Stepped:
        """`numbers` has the rows' slots, lengths, positions and block table, end to end."""
        count, axes = len(tokens), self.calling.position_axes
        positions_size = math.prod(axes) * count
        slots, lengths, positions, table = numbers.split(
            [count, count, positions_size, len(numbers) - 2 * count - positions_size]
        )
        rows, positions = Rows(slots, table.view(count, -1), lengths), positions.view(*axes, 1, count).long()
        embedded = embed(self.anatomy, tokens[None], self.calling.per_token)
        if route.head is not None:
            hidden, mass, states = self._decode(route.stack, embedded, positions, (), rows, options, True)
            assert hidden is not None
            return Stepped(multiply(route.head, hidden.to(route.head.weight.dtype)), mass, states)
        (mass, masses), layers = self._mass(rows, options), options.state_layers
        tap = self._tap(self.calling.inputs(embedded, positions, states=bool(layers)), rows, masses)
        logits, output = head.through_the_model(self.anatomy, tokens, torch.arange(count, device=tokens.device), tap)
        return Stepped(logits, mass, torch.stack(self._states(output, layers), 2)[0] if layers else None)

    def step(
        self, sequences: Sequence[CachedSequence], columns: Sequence[int], tokens: Tensor, options: PassOptions
    ) -> Stepped:
        with self.memory.using(), same_request():
            slots = [own.continue_from(at, [at])[0] for own, at in zip(sequences, columns, strict=True)]
            # A CPU's step is too short for a look at every module. The count of hooks ever made shows a new one.
            unchanged = self.memory.graphs is None and self._hooks_made == RemovableHandle.next_id
            route, count, width = self._route if unchanged else self.examine(), len(sequences), max(columns) + 1
            graphs = route.graphs if route.graphs is not None and route.graphs.works_for(_STEP) else None
            size, width = (count, width) if graphs is None else (buckets.sequences(count), buckets.columns(width))
            by_row = np.zeros((2 + len(sequences[0].offsets), size), dtype=np.int32)
            by_row[0] = NOWHERE
            by_row[0, :count], by_row[1, :count] = slots, np.add(columns, 1)
            by_row[2:, :count] = np.stack([own.offsets for own in sequences], 1) + columns
            numbers = np.concatenate([by_row.ravel(), block_table(sequences, width, size).ravel()])
            inputs = (F.pad(tokens, (0, size - count)) if size > count else tokens, to_device(numbers, tokens.device))
            if graphs is None:
                slow_products = route.stack is None and count > 1
                with few_row_products(self.anatomy.decoder) if slow_products else contextlib.nullcontext():
                    return self._step(route, options, *inputs)
            stepped = graphs.run(
                _STEP, (route.key, options), lambda *given: self._step(route, options, *given), *inputs
            )
            return Stepped._make(None if x is None else x[:count].clone() for x in stepped)

    def side_pass(
        self,
        prompt: RecordedPrompt,
        segments: Sequence[Segment],
        options: PassOptions,
        cores: Cores | None = None,
        slots: np.ndarray | None = None,
        least: buckets.Bucket | None = None,
    ) -> tuple[PackedSegments, Decoded, nn.Linear] | None:
        """None for a pass that gains nothing here, or that needs all that `PassTap` can do. The caller holds `memory`.

        The results last until the next pass. `slots` keeps each row's keys. `least` is for capturing a larger bucket.
        """
        route, asks = self.examine(), any(own.mass_rows or own.state_rows for own in segments)
        options = replace(options, likeliest=False) if asks else PassOptions()
        predicts = slots is not None or any(own.predicting for own in segments)
        blocks = any(own.recomputed and prompt.layouts[own.sequence].blocks for own in segments)
        if route.head is None or blocks:
            return None
        bucket = self._bucket(route, segments, options, least)
        if bucket is None and route.stack is None:
            return None
        if bucket is None and not any(own.mass_rows for own in segments):
            options = replace(options, mass_layers=())
        if not (predicts or options.mass_layers or options.state_layers):
            return None
        device = prompt.embeds.device
        keys = max(1, *(own.prefix for own in segments)) if bucket is None else bucket.columns
        packed = PackedSegments(segments if bucket is None else bucket.fill(segments), device, keys)
        table = to_device(block_table(prompt.cache.sequences, keys), device)
        kept = np.full(packed.rows, NOWHERE, dtype=np.int32)
        if slots is not None:
            kept[: len(slots)] = slots
        rows = Rows.of(packed, to_device(kept, device), table, with_mass=bool(options.mass_layers))
        given = decoder_inputs(self.anatomy, prompt, packed)
        embeds, added = given["inputs_embeds"], [x[0] for x in given.get(DEEPSTACK[1], ())]

        def work(embeds: Tensor, positions: Tensor, added: list[Tensor], rows: Rows, cores: Cores | None) -> Decoded:
            rows = rows if cores is None else rows._replace(key_mask=cores.hidden_from(rows.key_mask))
            return self._decode(route.stack, {"inputs_embeds": embeds}, positions, added, rows, options, predicts)

        cores = cores and cores.padded(len(packed.segments), packed.keys)
        with same_request():
            if bucket is None or route.graphs is None:
                return packed, work(embeds, given["position_ids"], added, rows, cores), route.head
            # One graph serves any number of cached sequences, and rows with or without an image's deeper features.
            own_lines = torch.arange(len(packed.segments), dtype=torch.int32, device=device)
            rows = rows._replace(block_table=table.index_select(0, packed.sequence), sequence=own_lines, max_rows=None)
            added = added or [torch.zeros_like(embeds[0])] * self.anatomy.deepstack_depth
            key = (route.key, options, predicts)
            return (
                packed,
                route.graphs.run(_SIDE_PASS, key, work, embeds, given["position_ids"], added, rows, cores),
                route.head,
            )

    def _bucket(
        self, route: _Route, segments: Sequence[Segment], options: PassOptions, least: buckets.Bucket | None
    ) -> buckets.Bucket | None:
        """None for a pass that is not captured."""
        if route.graphs is None or not route.graphs.works_for(_SIDE_PASS):
            return None
        bucket = least or buckets.for_pass(segments, with_mass=bool(options.mass_layers))
        lines = len(options.mass_layers) * self.anatomy.text_config.num_attention_heads if options.mass_by_head else 1
        return bucket if bucket and 4 * lines * bucket.lines * bucket.columns <= _MOST_CAPTURED_MASS else None


@dataclass(frozen=True)
class RunnerBatch(CachedBatch):
    """What a `RecordedPrompt` has for a cache once it is on the loop."""

    runner: Runner
