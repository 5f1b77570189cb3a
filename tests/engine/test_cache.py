"""Sequences that fork, go back and leave, against plain lists."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.harness import seeded
from uqkernels.engine import buckets
from uqkernels.engine.cache import CachedSequence, KeyCache, block_table
from uqkernels.engine.segments import Segment

MOVES = st.tuples(
    st.sampled_from(["write", "fork", "leave"]), st.integers(0, 99), st.integers(0, 99), st.integers(1, 9)
)


@seeded(50)
@given(st.lists(MOVES, max_size=30))
def test_each_sequence_reads_its_own_keys_and_no_slot_is_lost(moves):
    cache, written = KeyCache(), iter(range(1, 10**6))
    held = [(CachedSequence(cache, np.zeros(0, dtype=bool), np.zeros(1)), [])]
    for move, which, where, count in moves:
        sequence, values = held[which % len(held)]
        prefix = where % (len(values) + 1)
        if move == "fork":
            held.append((sequence.fork(prefix), values[:prefix]))
        elif move == "leave" and len(held) > 1:
            del held[which % len(held)]
        else:
            values[prefix:] = new = [next(written) for _ in range(count)]
            slots, keys = sequence.continue_from(prefix, range(prefix, len(values))), torch.tensor(new).view(1, -1, 1)
            cache.store(0, torch.tensor(slots).long(), keys, -keys)
        del sequence
        for line, (_, expected) in zip(block_table([own for own, _ in held], 300), held, strict=True):
            assert (line[len(expected) :] == -1).all()
            if expected:
                k, v = (x[line[: len(expected)]].flatten() for x in cache.pages(0))
                assert k.tolist() == (-v).tolist() == expected
        assert cache.capacity - cache.free == len({value for _, values in held for value in values})


def test_reserved_memory_stays_in_place():
    cache = KeyCache()
    cache.reserve(8)
    sequence = CachedSequence(cache, np.array([False, True, True]), np.zeros(1))
    cache.store(0, torch.tensor([0, 1, 2]), *torch.ones(2, 1, 3, 4))
    place, moves = cache.pages(0)[0].data_ptr(), cache.moves
    sequence.continue_from(3, range(3, 9))
    assert (sequence.slots[0], cache.free, cache.moves, cache.pages(0)[0].data_ptr()) == (-1, 0, moves, place)
    sequence.continue_from(9, [9])
    assert cache.moves == moves + 1


def test_a_filled_bucket_has_its_sizes():
    for rows in range(1, 513, 7):
        segments = [Segment(sequence=0, prefix=1500, start=1500, tokens=[1] * rows, mass_rows=[range(1)])]
        bucket = buckets.for_pass(segments, with_mass=True)
        filled = bucket.fill(segments)
        assert (sum(map(len, filled)), len(filled), sum(len(own.mass_rows) for own in filled), 4096) == bucket
        assert bucket.rows <= max(rows + 31, 1.5 * rows)
    assert buckets.for_pass([Segment(sequence=0, prefix=1, start=1, tokens=[1] * 513)], with_mass=False) is None
