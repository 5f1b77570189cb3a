"""Segments laid end to end, as the tensors that `ops.packed_attention` and an engine take."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqkernels.passes.segments import Reading, Segment


class PackedSegments:
    """S segments with T rows in all. Rows are numbered through the whole pass here.

    Attributes:
        keys: N, the longest prefix.
        row_starts, sequence, prefix_len, key_mask, row_mask, mass_rows: as `ops.packed_attention` takes them.
        row_sequence, row_column: int64 [T], where in the cache each row belongs.
        token_ids: int64 [T], with 0 for a recomputed row, which has its embedding from the prefill.
        predicting, targets, state_rows: int64, those of all the segments.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self.starts = [0, *itertools.accumulate(map(len, segments))]
        self.rows, self.max_rows = self.starts[-1], max(map(len, segments))
        self.keys = max(segment.prefix for segment in segments)
        self.row_starts = self.tensor(self.starts, torch.int32)
        self.sequence = self.tensor((segment.sequence for segment in segments), torch.int32)
        self.prefix_len = self.tensor((segment.prefix for segment in segments), torch.int32)
        self.row_sequence = self.tensor(segment.sequence for segment in segments for _ in range(len(segment)))
        self.row_column = self.tensor(column for segment in segments for column in segment.columns)

        self.token_ids = self.tensor(token for own in segments for token in (*[0] * len(own.recomputed), *own.tokens))

        placed = list(zip(self.starts, segments, strict=False))
        self.predicting = self.tensor(start + row for start, segment in placed for row in segment.predicting)
        self.targets = self.tensor(token for segment in segments for token in segment.targets)
        self.state_rows = self.tensor(start + row for start, segment in placed for row in segment.state_rows)
        spans = ((start + rows.start, start + rows.stop) for start, segment in placed for rows in segment.mass_rows)
        self.mass_rows = self.tensor(spans, torch.int32).view(-1, 2)

        visible = np.ones((len(segments), self.keys), dtype=bool)
        for own, segment in zip(visible, segments, strict=True):
            own[[column for column in segment.hidden if column < segment.prefix]] = False
        self.key_mask = None if visible.all() else torch.from_numpy(visible).to(device)
        shown = [column not in segment.hidden for segment in segments for column in segment.columns]
        self.row_mask = None if all(shown) else self.tensor(shown, torch.bool)

    def tensor(self, values: Iterable[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self.device)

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
