"""Typical calls of `ops.packed_attention`, and the same work done with `ops.attention`, for a CPU or a GPU."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops


@dataclass(frozen=True)
class Packing:
    lengths: tuple[int, ...]  # the rows of each segment
    keys: int  # in each cached sequence, all of them in every prefix
    hidden: float = 0.0  # the share of the cached keys that a segment does not see
    shared: bool = False  # whether all segments continue one sequence, and not one each
    with_mass: int = 0  # how many of the last segments add to the mass


PACKINGS = {
    "55 rows after 600 keys": Packing((55,), 600, hidden=0.6),
    "290 rows after 5 keys": Packing((290,), 5, hidden=0.6),
    "one row with mass": Packing((1,), 600, with_mass=1),
    "eight replays": Packing((26, 40, 55, 70, 90, 110, 130, 150), 600, hidden=0.6),
    "41 segments on one prefix": Packing((110, *[13] * 20, *[2] * 20), 200, shared=True, with_mass=20),
}


class PackedCall:
    """Random inputs for a packing. `shape` is (heads, key heads, head size), and `randn` makes a tensor."""

    def __init__(self, packing: Packing, shape: tuple[int, int, int], randn: Callable[..., Tensor]) -> None:
        heads, kv_heads, size = shape
        self.packing, count = packing, len(packing.lengths)
        self.starts = [0, *itertools.accumulate(packing.lengths)]
        self.rows = randn(self.starts[-1], heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], 1)
        self.cache = randn(2, 1 if packing.shared else count, kv_heads, packing.keys, size).unbind()
        self.device = self.cache[0].device
        int32 = partial(torch.tensor, dtype=torch.int32, device=self.device)
        self.options: dict[str, Any] = {
            "row_starts": int32(self.starts),
            "sequence": int32([0 if packing.shared else s for s in range(count)]),
            "prefix_len": int32([packing.keys] * count),
            "max_rows": max(packing.lengths),
            "key_mask": torch.rand(count, packing.keys, device=self.device) >= packing.hidden,
        }
        if packing.with_mass:
            self.options["mass_rows"] = int32(list(itertools.pairwise(self.starts))[-packing.with_mass :])
            self.options["mass"] = torch.zeros(packing.with_mass, packing.keys, device=self.device)

    def packed(self, backend: str) -> Tensor:
        return ops.packed_attention(*self.rows, *self.cache, **self.options, backend=backend)

    def results(self, backend: str) -> tuple[Tensor, ...]:
        """The output and any mass, from one call."""
        mass = [self.options["mass"].zero_()] if self.packing.with_mass else []
        return self.packed(backend), *(x.clone() for x in mass)

    def baselines(self, backend: str) -> dict[str, Callable[[], list[Tensor]]]:
        """Two `ops.attention` calls and a merge, for each run of equal lengths or for one padded batch.

        Their inputs are laid out beforehand, and their mass is not rescaled after the merge. Both favour them.
        """
        lengths, everything = self.packing.lengths, range(len(self.packing.lengths))
        batchings = {"by length": [list(run) for _, run in itertools.groupby(everything, lengths.__getitem__)]}
        if len(set(lengths)) > 1:
            batchings["padded"] = [list(everything)]
        calls = {name: [self._batch(run, backend) for run in runs] for name, runs in batchings.items()}
        return {f"two calls, {name}": partial(_call_all, work) for name, work in calls.items()}

    def _batch(self, segments: list[int], backend: str) -> Callable[[], Tensor]:
        chosen, count = slice(segments[0], segments[-1] + 1), len(segments)
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        q, k, v = (pad(list(x.split(self.packing.lengths)[chosen])).transpose(1, 2) for x in self.rows)
        k_cache, v_cache = (x.expand(count, -1, -1, -1) if self.packing.shared else x[chosen] for x in self.cache)
        key_mask, mass = self.options["key_mask"][chosen], None
        if chosen.stop > len(self.packing.lengths) - self.packing.with_mass:
            mass = torch.zeros(count, self.packing.keys, device=self.device)
        attend = partial(ops.attention, return_lse=True, backend=backend)

        def call() -> Tensor:
            cached, cached_lse = attend(q, k_cache, v_cache, key_mask=key_mask, causal=False, mass=mass)
            own, own_lse = attend(q, k, v)
            return torch.lerp(own, cached, torch.sigmoid(cached_lse - own_lse)[..., None].to(q.dtype))

        return call


def _call_all(calls: Iterable[Callable[[], Tensor]]) -> list[Tensor]:
    return [call() for call in calls]
