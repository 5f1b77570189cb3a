"""The attention of one side pass, which takes the place of vLLM's in every layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.vllm.device.cache import LayerCache
from uqkernels.vllm.jobs import Job, Order
from uqkernels.vllm.side_pass import SidePass


class PassAttention:
    """Call it for each layer. `mass` and `drift` then have the sums for this rank's heads, as in `PassValues`."""

    def __init__(self, caches: Sequence[LayerCache], side_pass: SidePass) -> None:
        self._caches, self._pass, options = caches, side_pass, side_pass.options
        groups, device = {cache.group: cache for cache in caches}, caches[0].layer.kv_cache.device
        tables = {
            group: cache.page_table([job.blocks[group] for job in side_pass.jobs]) for group, cache in groups.items()
        }
        slots = {group: table.shape[1] * groups[group].page_size for group, table in tables.items()}
        self.packed = packed = PackedSegments(side_pass.segments, device, keys=max(slots.values()))
        heads = (len(options.mass_layers), caches[0].layer.num_heads) if options.mass_by_head else ()
        self.mass = torch.zeros((len(packed.mass_rows), *heads, packed.keys), dtype=torch.float32, device=device)
        self.drift = self.mass.new_zeros((2, 1, packed.rows if side_pass.compare_keys else 0))
        self._masses = {group: self.mass[..., :count] for group, count in slots.items()}
        self._arguments: dict[int, dict[str, Any]] = {
            group: {
                "block_table": table, "row_starts": packed.row_starts, "sequence": packed.sequence,
                "prefix_len": packed.prefix_len, "max_rows": packed.max_rows,
                "key_mask": None if packed.key_mask is None else packed.key_mask[:, : slots[group]],
            }
            for group, table in tables.items()
        }  # fmt: skip

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[R, H, D], for queries [R, H, D], and keys and values [R, Hkv, D]. Rows after the last segment get zeros."""
        cache, options, summing = self._caches[layer], self._pass.options, {}
        if layer in options.mass_layers and self.mass.numel():
            mass = self._masses[cache.group]
            own = mass[:, options.mass_layers.index(layer)] if options.mass_by_head else mass
            summing = {"mass": own, "mass_rows": self.packed.mass_rows}
        if self._pass.compare_keys and layer in (0, len(self._caches) - 1):
            self.drift[min(layer, 1), 0] = self._drift(cache, k[: self.packed.rows])
        return cache.attend(q, k, v, **self._arguments[cache.group], **summing)

    def _drift(self, cache: LayerCache, k: Tensor) -> Tensor:
        table = self._arguments[cache.group]["block_table"]
        columns = self.packed.row_column.clamp(max=table.shape[1] * cache.page_size - 1)
        return cache.drift(k, table[self.packed.row_sequence, columns // cache.page_size], columns % cache.page_size)


def trial_pass(caches: Sequence[LayerCache], segments: int, rows: int, options: PassOptions) -> SidePass:
    """That many segments of that many rows. They read only block 0, which vLLM keeps for padding."""
    job = Job(Order(ticket=""), [0], [0], [], ([0],) * (1 + max(cache.group for cache in caches)), [], None)
    asked: dict[str, Any] = {"predicting": range(rows), "targets": [0] * rows, "mass_rows": [range(rows)]}
    return SidePass([job], [Segment(sequence=0, prefix=1, tokens=[0] * rows, start=1, **asked)] * segments, options)


def compile_kernels(caches: Sequence[LayerCache], most_rows: int) -> None:
    """Makes Triton compile each variant of our attention that a pass of up to `most_rows` rows can need.

    The tiles depend on the number of segments and on the longest, so both go up a ladder that passes over no tile.
    """
    ladder = np.unique(np.geomspace(1, most_rows, 48).round().astype(int)).tolist()
    shapes = {shape for n in ladder for shape in ((1, n), (min(n, 1024), 1), (min(most_rows // n, 1024), n))}
    for index in {cache.variant: index for index, cache in enumerate(caches)}.values():
        layer = caches[index].layer
        q, k = (
            torch.zeros((most_rows, heads, layer.head_size), dtype=layer.dtype, device=layer.kv_cache.device)
            for heads in (layer.num_heads, layer.num_kv_heads)
        )
        for segments, rows in shapes:
            attention, count = (
                PassAttention(caches, trial_pass(caches, segments, rows, PassOptions((index,)))),
                segments * rows,
            )
            attention(index, q[:count], k[:count], k[:count])
