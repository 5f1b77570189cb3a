"""A cache of keys and values in which sequences fork, go back and leave without moving a key.

Every token has a slot, and a sequence is the list of its tokens' slots. To the attention kernels that list is a block
table with pages of one token. Sequences that start alike share slots, and a slot is free once no sequence has it.
"""

import collections
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

NOWHERE = -1  # the slot of padding. The kernels neither read nor write it.
_GROWTH = 1.5


class KeyCache:
    """It grows when it runs out of slots, which moves it. `reserve` beforehand keeps it in one place.

    Attributes:
        moves: how often its memory has changed, for whoever keeps addresses.
        lock: threads that share the cache hold this while they run anything on it.
    """

    def __init__(self) -> None:
        self.moves, self.lock = 0, threading.RLock()
        self._layers: dict[int, Tensor] = {}  # [2, Hkv, slots, D], so that one head's keys lie together
        self._pages: dict[int, tuple[Tensor, Tensor]] = {}
        # How many sequences have each slot. Slot 0 takes what `store` is told to write nowhere.
        self._users = np.ones(1, dtype=np.int32)
        self._released: collections.deque[np.ndarray] = collections.deque()

    @property
    def capacity(self) -> int:
        return len(self._users) - 1

    @property
    def free(self) -> int:
        return len(self._free_slots())

    @property
    def slot_bytes(self) -> int:
        """What one token takes, in all the layers."""
        return sum(x.nbytes // x.shape[2] for x in self._layers.values())

    def _free_slots(self) -> np.ndarray:
        with self.lock:
            while self._released:
                slots = self._released.pop()
                self._users[slots[slots != NOWHERE]] -= 1
            return np.flatnonzero(self._users == 0)

    def reserve(self, count: int) -> None:
        """Grow, if fewer than `count` slots are free."""
        with self.lock:
            if (missing := count - self.free) <= 0:
                return
            old = len(self._users)
            size = max(old + missing, math.ceil(old * _GROWTH) if self._layers else 0)
            self.moves += 1
            for layer in list(self._layers):  # one at a time, so that the cache is never held twice
                held = self._layers[layer]
                self._allocate(layer, held[0], size)[:, :, :old] = held[:, :, :old]
            self._users = np.pad(self._users, (0, size - old))

    def _allocate(self, layer: int, like: Tensor, slots: int) -> Tensor:
        heads, _, size = like.shape
        with torch.inference_mode(False):  # or it could not be written to outside it
            memory = self._layers[layer] = torch.empty(2, heads, slots, size, dtype=like.dtype, device=like.device)
            k, v = (x.as_strided((slots, 1, heads, size), (size, size, slots * size, 1)) for x in memory)
        self._pages[layer] = k, v
        return memory

    def take(self, count: int) -> np.ndarray:
        with self.lock:
            if len(slots := self._free_slots()) < count:
                self.reserve(count)
                slots = self._free_slots()
            self._users[slots[:count]] = 1
            return slots[:count].astype(np.int32)

    def share(self, slots: np.ndarray) -> None:
        with self.lock:
            self._users[slots[slots != NOWHERE]] += 1

    def release(self, slots: np.ndarray) -> None:
        """It takes no lock, since a sequence may be collected anywhere, even as Python exits."""
        self._released.append(slots)

    def pages(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values as the ops take them beside a block table: [slots, 1, Hkv, D]."""
        return self._pages[layer]

    def store(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Write `k` and `v` [Hkv, T, D] to `slots`, which are int64 [T], with 0 for nowhere."""
        if layer not in self._layers:
            self._allocate(layer, k, len(self._users))
        memory = self._layers[layer]
        slots = slots.to(memory.device)
        memory[0].index_copy_(1, slots, k)
        memory[1].index_copy_(1, slots, v)


class CachedSequence:
    """The slot of each column of one sequence. Dropping it frees the slots that no other sequence has.

    Attributes:
        offsets: for each axis of the model's positions, a new token's position less its column.
    """

    def __init__(self, cache: KeyCache, present: np.ndarray, offsets: np.ndarray) -> None:
        """Takes a slot for each column that is `present`. The others are padding."""
        self.cache, self.offsets = cache, offsets
        self.slots = np.full(len(present), NOWHERE, dtype=np.int32)
        self._spare = self.slots[:0]
        self.slots[present] = cache.take(int(present.sum()))

    def __len__(self) -> int:
        return len(self.slots)

    def __del__(self) -> None:
        self.cache.release(self.slots)
        self.cache.release(self._spare)

    def fork(self, columns: int | None = None) -> "CachedSequence":
        """Another sequence with the first `columns` of this one, or with all."""
        twin = CachedSequence.__new__(CachedSequence)
        twin.cache, twin.offsets, twin.slots, twin._spare = (
            self.cache,
            self.offsets,
            self.slots[:columns],
            self.slots[:0],
        )
        self.cache.share(twin.slots)
        return twin

    def reserve(self, count: int) -> None:
        """Set aside slots, so that the next `count` tokens are sure of theirs."""
        if count > len(self._spare):
            self._spare = np.concatenate([self._spare, self.cache.take(count - len(self._spare))])

    def continue_from(self, prefix: int, columns: Sequence[int]) -> np.ndarray:
        """Go back to the first `prefix` columns, and return new slots for the later, ascending `columns`."""
        if prefix < len(self.slots):
            dropped, self.slots = self.slots[prefix:], self.slots[:prefix]
            self.cache.release(dropped)
        self.reserve(len(columns))
        new, self._spare = self._spare[: len(columns)], self._spare[len(columns) :]
        slots = np.full(columns[-1] + 1, NOWHERE, dtype=np.int32)
        slots[:prefix], slots[columns] = self.slots, new
        self.slots = slots
        return new


def block_table(sequences: Sequence[CachedSequence], columns: int, rows: int | None = None) -> np.ndarray:
    """int32 [rows, columns]: each sequence's slots, cut or filled up to that size."""
    table = np.full((rows or len(sequences), columns), NOWHERE, dtype=np.int32)
    for line, sequence in zip(table, sequences, strict=False):
        line[: len(sequence)] = sequence.slots[:columns]
    return table


@dataclass(frozen=True)
class CachedBatch:
    """Some sequences of one cache."""

    keys: KeyCache
    sequences: Sequence[CachedSequence]
