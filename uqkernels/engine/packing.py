"""Segments laid end to end, as the tensors that `ops.packed_attention` and an engine take."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.segments import Reading, Segment
from uqkernels.engine.transfers import to_device
from uqkernels.ops import _dispatch


class Cores(NamedTuple):
    """Hides from each of a pass's first R segments the core that the device picks, so that the host need not wait."""

    mass: Tensor  # [R, P]
    is_image: Tensor  # bool [R, P]
    ratio: float

    def padded(self, segments: int, keys: int) -> "Cores":
        """For a key mask of that size. All the image tokens lie within its `keys`."""
        sizes = (0, keys - self.mass.shape[1], 0, segments - len(self.mass))
        return Cores(F.pad(self.mass, sizes), F.pad(self.is_image, sizes), self.ratio)

    def hidden_from(self, key_mask: Tensor | None) -> Tensor:
        visible = ~ops.topk_mask(self.mass, self.is_image, self.ratio)
        return visible if key_mask is None else key_mask & visible


class PackedSegments:
    """S segments with T rows in all. Rows are numbered through the whole pass here.

    Attributes:
        keys: N, the longest prefix.
        row_starts, sequence, prefix_len, key_mask, row_mask, mass_rows: as `ops.packed_attention` takes them.
        row_sequence, row_column: int64 [T], where in the cache each row belongs.
        token_ids: int64 [T], with 0 for a recomputed row, which has its embedding from the prefill.
        predicting, targets, state_rows: int64, those of all the segments.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, keys: int | None = None, tokens: Tensor | None = None
    ) -> None:
        """`keys` sets a larger N. `tokens`, which is on the device, replaces the ids of the first rows."""
        self.segments, self.device = segments, device
        self.starts = [0, *itertools.accumulate(map(len, segments))]
        self.rows, self.max_rows = self.starts[-1], max(map(len, segments))
        self.keys = max(segment.prefix for segment in segments) if keys is None else keys
        placed = list(zip(self.starts, segments, strict=False))
        columns = [segment.columns for segment in segments]

        self.row_starts, self.sequence, self.prefix_len, spans = self.tensors(
            torch.int32,
            self.starts,
            [segment.sequence for segment in segments],
            [segment.prefix for segment in segments],
            [start + end for start, own in placed for rows in own.mass_rows for end in (rows.start, rows.stop)],
        )
        self.mass_rows = spans.view(-1, 2)
        wide = self.tensors(
            torch.int64,
            [segment.sequence for segment in segments for _ in range(len(segment))],
            [column for own in columns for column in own],
            [token for own in segments for token in (*[0] * len(own.recomputed), *own.tokens)],
            [start + row for start, segment in placed for row in segment.predicting],
            [token for segment in segments for token in segment.targets],
            [start + row for start, segment in placed for row in segment.state_rows],
        )
        self.row_sequence, self.row_column, self.token_ids, self.predicting, self.targets, self.state_rows = wide
        if tokens is not None:
            self.token_ids[: len(tokens)] = tokens

        visible = np.ones((len(segments), self.keys), dtype=bool)
        for own, segment in zip(visible, segments, strict=True):
            own[[column for column in segment.hidden if column < segment.prefix]] = False
        shown = [column not in segment.hidden for segment, own in zip(segments, columns, strict=True) for column in own]
        # On a GPU, leaving out a mask would select another kernel, which would have to be compiled.
        always = _dispatch.is_gpu(device)
        self.key_mask = to_device(visible, device) if always or not visible.all() else None
        self.row_mask = self.tensor(shown, torch.bool) if always or not all(shown) else None

    def tensor(self, values: Iterable[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        """`values` on the device. The host does not wait for the copy."""
        return to_device(list(values), self.device, dtype)

    def tensors(self, dtype: torch.dtype, *lists: list[int]) -> tuple[Tensor, ...]:
        """Several lists in one copy."""
        return self.tensor(itertools.chain(*lists), dtype).split(list(map(len, lists)))

    def candidates(self) -> tuple[Tensor, Tensor]:
        """For each candidate of each segment: its row, as an index into `predicting`, and its token."""
        starts = itertools.accumulate((len(segment.predicting) for segment in self.segments), initial=0)
        pairs = (
            (start + row, token)
            for start, own in zip(starts, self.segments, strict=False)
            for row, token in itertools.zip_longest(
                own.candidate_rows, own.candidates, fillvalue=len(own.predicting) - 1
            )
        )
        rows, tokens = self.tensor(pairs).view(-1, 2).T
        return rows, tokens

    def unpack(self, whole: Reading) -> list[Reading]:
        """Cut the values of the whole pass into a view for each segment."""
        asked_by = (*["predicting"] * 4, "candidates", "mass_rows", "state_rows")
        pieces = (
            values.split([len(getattr(segment, field)) if len(values) else 0 for segment in self.segments])
            for values, field in zip(whole, asked_by, strict=True)
        )
        return list(map(Reading._make, zip(*pieces, strict=True)))
