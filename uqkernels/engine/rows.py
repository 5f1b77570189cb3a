"""The rows of one pass as tensors: where their keys go in the cache, and which keys they see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.segments import PassOptions


class Rows(NamedTuple):
    """T rows in S segments. The fields mean what they do in `ops.packed_attention`.

    A decode step has only the first three. Each of its rows is a sequence, whose length counts the row's own key.
    """

    slots: Tensor  # int32 [T]; -1 for a key that is not kept
    block_table: Tensor | None  # int32 [sequences, N]; None for a dense cache
    lengths: Tensor  # int32 [S], the columns that each segment sees
    row_starts: Tensor | None = None
    sequence: Tensor | None = None
    key_mask: Tensor | None = None
    row_mask: Tensor | None = None
    positions: Tensor | None = None
    mass_rows: Tensor | None = None
    max_rows: int | None = None

    @classmethod
    def of(cls, packed: PackedSegments, slots: Tensor, block_table: Tensor | None, with_mass: bool = True) -> "Rows":
        return cls(
            slots, block_table, packed.prefix_len, packed.row_starts, packed.sequence, packed.key_mask,
            packed.row_mask, packed.row_column.int(), packed.mass_rows if with_mass else None, packed.max_rows,
        )  # fmt: skip

    def masses(self, options: PassOptions, depth: int, heads: int, keys: int) -> tuple[Tensor, list[Tensor | None]]:
        """Zeros for the mass that `options` asks for, and each layer's place in them."""
        by_head = (len(options.mass_layers), heads) if options.mass_by_head else ()
        lines = len(self.lengths if self.mass_rows is None else self.mass_rows)
        mass = self.lengths.new_zeros((lines, *by_head, keys), dtype=torch.float32)
        places: list[Tensor | None] = [None] * depth
        for index, layer in enumerate(options.mass_layers if mass.numel() else ()):
            places[layer] = mass[:, index] if options.mass_by_head else mass
        return mass, places

    @property
    def is_step(self) -> bool:
        return self.row_starts is None

    def packed(self) -> dict[str, Any]:
        """The keywords of `ops.packed_attention` that are the same for every layer."""
        named = self._asdict()
        del named["slots"]
        named["prefix_len"] = named.pop("lengths")
        return named

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, pages: tuple[Tensor, Tensor], mass: Tensor | None, **layer: Any
    ) -> Tensor:
        """[T, H, D], for `q` of that shape. A step's `k` and `v` must be in the cache already."""
        if self.is_step:
            out = ops.attention(
                q[:, :, None], *pages, block_table=self.block_table, kv_len=self.lengths, mass=mass, **layer
            )
            return out[:, :, 0]
        options = self.packed() | ({"mass_rows": None} if mass is None else {"mass": mass})
        return ops.packed_attention(q, k, v, pages[0], pages[1], **options, **layer)
