"""The rows of one pass as tensors: where their keys go in the cache, and which keys they see."""

from typing import Any, NamedTuple

from torch import Tensor

from uqkernels import ops


class Rows(NamedTuple):
    """T rows in S segments. The fields mean what they do in `ops.packed_attention`.

    A decode step has only the first three. Each of its rows is a sequence, whose length counts the row's own key.
    """

    slots: Tensor  # int32 [T]; -1 for a key that is not kept
    block_table: Tensor  # int32 [sequences, N]
    lengths: Tensor  # int32 [S], the columns that each segment sees
    row_starts: Tensor | None = None
    sequence: Tensor | None = None
    key_mask: Tensor | None = None
    row_mask: Tensor | None = None
    positions: Tensor | None = None
    mass_rows: Tensor | None = None
    max_rows: int | None = None

    @property
    def is_step(self) -> bool:
        return self.row_starts is None

    @property
    def mass_lines(self) -> int:
        return len(self.lengths if self.mass_rows is None else self.mass_rows)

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
