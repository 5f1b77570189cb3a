"""`packed_attention` against the oracle: segments, shared prefixes, hidden keys, mass by span and untrusted indices."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.attention_cases import int32, random_mask
from tests.ops.harness import assert_same_bits, every_dtype, rand, randn, scattered, seeded
from tests.ops.packed_cases import check_packed, packed_inputs
from tests.ops.test_attention_features import paged_cache, shuffled_pages

# (rows, sequence, prefix length). Few rows and many, an empty segment, no prefix, and prefixes that are shared.
MIXED = [(1, 0, 90), (40, 1, 67), (0, 0, 5), (3, 1, 67), (7, 0, 0), (2, 1, 30)]
ROWS = sum(rows for rows, _, _ in MIXED)
FEW = [(1, 1, 90), (2, 0, 13)]
LOWEST, HIGHEST = -(2**31), 2**31 - 1

both_masses = pytest.mark.parametrize("mass", ["summed", "per head"])
both_packings = pytest.mark.parametrize("segments", [MIXED, FEW], ids=["mixed", "few"])


@every_dtype
@both_packings
def test_segments_with_hidden_keys(backend, dtype, segments):
    tensors, index = packed_inputs(segments, dtype=dtype)
    masks = {"key_mask": random_mask(len(segments), 90, 0.6), "row_mask": rand(len(tensors[0])) > 0.3}
    check_packed(backend, tensors, **index, **masks, max_rows=max(segments)[0])


@pytest.mark.parametrize(("group", "size"), [(1, 128), (3, 64), (7, 20)])
def test_head_shapes(backend, group, size):
    tensors, index = packed_inputs([(5, 0, 33), (18, 1, 40), (1, 0, 40)], 1, group, 40, size, torch.bfloat16)
    check_packed(backend, tensors, **index, mass=None)


@both_masses
def test_a_long_segment(backend, mass):
    """Its own keys fill several blocks, its rows several tiles, and its spans cross from one tile to the next."""
    tensors, index = packed_inputs([(2, 0, 9), (210, 0, 70)], 1, 2, 70, 16)
    spans = int32([[2, 212], [60, 150], [211, 212]])
    check_packed(backend, tensors, **index, mass=mass, mass_rows=spans, row_mask=rand(212) > 0.1)


def test_many_segments(backend):
    """There are more of them than the Triton kernels search in one step."""
    segments = [(1 + i % 3 if i % 20 == 19 else 0, i % 2, i % 9) for i in range(160)]
    tensors, index = packed_inputs(segments, 1, 1, 8, 16)
    check_packed(backend, tensors, **index, mass_rows=int32([[0, 2], [len(tensors[0]) - 1, len(tensors[0])]]))


def test_it_equals_attention_over_a_cache_that_holds_the_rows(backend):
    (q, k, v, k_cache, v_cache), index = packed_inputs([(20, 1, 50)])
    keys, values = (
        torch.cat([old[1, :, :50], new.transpose(0, 1)], 1)[None] for old, new in [(k_cache, k), (v_cache, v)]
    )
    expected = backend("attention", q.transpose(0, 1)[None], keys, values, window=30)[0].transpose(0, 1)
    torch.testing.assert_close(backend("packed_attention", q, k, v, k_cache, v_cache, **index, window=30), expected)


@both_masses
def test_spans_overlap_are_empty_and_leave_rows_out(backend, mass):
    tensors, index = packed_inputs(MIXED, kv_heads=1)
    spans = int32([[42, 44], [5, 30], [0, 1], [9, 9], [20, 41], [5, 30], [43, 44], [45, 47], [30, 20]])
    check_packed(backend, tensors, **index, mass=mass, mass_rows=spans, key_mask=random_mask(6, 90))


@both_masses
def test_mass_by_row(backend, mass):
    tensors, index = packed_inputs([(11, 0, 30), (2, 1, 20)], 1, 3, 30, 16)
    check_packed(backend, tensors, **index, mass=mass, mass_rows=int32([[i, i + 1] for i in range(13)]))


@pytest.mark.parametrize("window", [1, 37, 2**40])
@pytest.mark.parametrize("order", ["default", "with gaps", "shuffled"])
def test_window(backend, window, order):
    tensors, index = packed_inputs(MIXED, kv_heads=1, size=16)
    positions = {"default": None, "with gaps": 60 + 2 * torch.arange(ROWS).int(), "shuffled": (150 * rand(ROWS)).int()}
    check_packed(
        backend, tensors, **index, window=window, positions=positions[order], row_mask=rand(ROWS, seed=1) > 0.2
    )


@both_packings
def test_softcap_and_sinks(backend, segments):
    tensors, index = packed_inputs(segments, size=16)
    check_packed(backend, tensors, **index, softcap=1.5, sinks=torch.tensor([-torch.inf, 0.5, 6.0, 60.0]), scale=0.4)


@pytest.mark.parametrize(
    ("layout", "page_size"), [("tokens outside heads", 16), ("heads outside tokens", 3), ("k then v", 1)]
)
def test_paged_cache(backend, layout, page_size):
    blocks = 96 // page_size
    tensors, index = packed_inputs(MIXED, size=16, dtype=torch.bfloat16)
    tensors[3:] = paged_cache(layout, 2 * blocks, page_size, torch.bfloat16, size=16)
    check_packed(backend, tensors, **index, block_table=shuffled_pages(2, blocks), key_mask=random_mask(6, 96))


@pytest.mark.parametrize("empty", ["no slots", "no sequences", "no pages", "no blocks"])
def test_an_empty_cache(backend, empty):
    tensors, index = packed_inputs([(9, 0, 0), (1, 0, 4)], size=16)
    shape, table = {
        "no slots": ((1, 2, 0, 16), None),
        "no sequences": ((0, 2, 8, 16), None),
        "no pages": ((0, 4, 2, 16), int32([[0, 1]])),
        "no blocks": ((3, 4, 2, 16), int32([[]])),
    }[empty]
    check_packed(backend, [*tensors[:3], randn(*shape), randn(*shape)], **index, block_table=table)


def test_no_rows_no_segments_and_no_spans(backend):
    tensors, index = packed_inputs([(0, 0, 5)], size=16)
    check_packed(backend, tensors, **index)
    tensors, index = packed_inputs([(3, 0, 5)], size=16)
    check_packed(backend, tensors, **index, mass_rows=int32([]).view(0, 2))
    check_packed(backend, tensors, row_starts=int32([0]), sequence=int32([]), prefix_len=int32([]), sinks=rand(4))


@both_packings
def test_a_row_that_sees_nothing_gives_zeros(backend, segments):
    tensors, index = packed_inputs(segments, size=16)
    masks = {"key_mask": torch.zeros(len(segments), 90).bool(), "row_mask": torch.zeros(len(tensors[0])).bool()}
    out, lse, _ = check_packed(backend, tensors, **index, **masks)
    assert not out.any()
    assert (lse == -torch.inf).all()


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
def test_nan_in_one_segment_reaches_no_other(backend):
    """Segment 1 sees a cached key that its neighbours hide, and its own rows hold NaN too."""
    tensors, index = packed_inputs([(9, 0, 40), (9, 0, 40), (1, 0, 40)], size=16)
    key_mask = torch.ones(3, 90, dtype=torch.bool)
    key_mask[[0, 2], 7] = False

    def others():
        mass = torch.zeros(3, 90)
        out = backend("packed_attention", *tensors, **index, key_mask=key_mask, mass=mass)
        return out[:9], out[18:], mass[[0, 2]]

    clean = others()
    for x in tensors[:3]:
        x[9:18] = torch.nan
    for cache in tensors[3:]:
        cache[0, :, 7] = torch.nan
    assert all(x.isfinite().all() for x in clean)
    assert_same_bits(others(), clean)


def test_any_strides_and_inputs_are_left_as_they_were(backend):
    tensors, index = packed_inputs(MIXED, size=16)
    q, k, v, k_cache, v_cache = tensors
    tensors = [scattered(q), k.transpose(0, 1).contiguous().transpose(0, 1), scattered(v), scattered(k_cache), v_cache]
    index |= {
        "key_mask": random_mask(6, 90), "row_mask": rand(ROWS) > 0.2, "positions": (99 * rand(ROWS)).int(),
        "mass_rows": int32([[1, 30], [41, 43]]), "sinks": rand(4),
    }  # fmt: skip
    options = {name: scattered(x) for name, x in index.items()}
    first = check_packed(backend, tensors, **options, window=60, layout=scattered)
    before = [x.clone() for x in tensors]
    assert_same_bits(check_packed(backend, tensors, **options, window=60, layout=scattered), first)
    assert_same_bits(tensors, before)


@pytest.mark.parametrize("max_rows", [0, 1, 10**6])
def test_a_wrong_max_rows_costs_only_time(backend, max_rows):
    tensors, index = packed_inputs(MIXED, kv_heads=1, size=16)
    check_packed(backend, tensors, **index, max_rows=max_rows)


@pytest.mark.parametrize(
    "wrong",
    [
        {"row_starts": [3, 4, 20, 20, 30, 31, 40]},
        {"row_starts": [LOWEST, -1, 20, 50, 54, HIGHEST, HIGHEST]},
        {"row_starts": [9, 30, 2, 35, LOWEST, 50, 0]},
        {"sequence": [-1, 2, 0, HIGHEST, LOWEST, 1]},
        {"prefix_len": [HIGHEST, 91, 0, -1, HIGHEST, LOWEST]},
        {"mass_rows": [[LOWEST, HIGHEST], [30, HIGHEST], [52, 54], [53, 60], [HIGHEST, LOWEST], [-5, -1], [42, 48]]},
        {"row_starts": [3, 4, 20, 20, 30, 31, 40], "mass_rows": [[0, 10], [35, 50], [40, 50]]},
        {"positions": [LOWEST, HIGHEST, 70] * 17 + [HIGHEST, LOWEST]},
    ],
    ids=lambda wrong: "+".join(wrong),
)
def test_indices_out_of_range(backend, wrong):
    tensors, index = packed_inputs(MIXED, kv_heads=1, size=16)
    index |= {name: int32(values) for name, values in wrong.items()}
    check_packed(backend, tensors, **index, window=50, sinks=rand(2), key_mask=random_mask(6, 90))


def test_pages_and_sequences_out_of_range_hide_their_keys(backend):
    tensors, index = packed_inputs([(1, 0, 80), (12, 1, 1000), (3, 2, 80), (9, -1, 80)], size=16)
    tensors[3:] = paged_cache("k then v", 6, 16, torch.float32, size=16)
    check_packed(backend, tensors, **index, block_table=int32([[2, -1, 5, 6, 1], [HIGHEST, 3, LOWEST, 3, 4]]))


@pytest.mark.smoke
@both_packings
def test_every_feature_at_once(backend, segments):
    tensors, index = packed_inputs(segments, dtype=torch.float16)
    tensors[3:], rows = paged_cache("tokens outside heads", 12, 16, torch.float16), len(tensors[0])
    check_packed(
        backend, tensors, **index, block_table=shuffled_pages(2, 6), key_mask=random_mask(len(segments), 96, 0.3),
        row_mask=rand(rows) > 0.2, window=70, positions=80 + torch.arange(rows).int(), softcap=5.0, sinks=3 * rand(4),
        scale=0.2, mass="per head", mass_rows=int32([[1, 3], [0, 1]]),
    )  # fmt: skip


@seeded(6)
@given(
    segments=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 1), st.integers(0, 70)), min_size=1, max_size=4),
    group=st.integers(1, 4),
    window=st.none() | st.integers(1, 60),
    mass=st.sampled_from(["summed", "per head"]),
)
def test_random_packings(backend, segments, group, window, mass):
    tensors, index = packed_inputs(segments, 1, group, 70, 16)
    halves = [[(start + stop) // 2, stop] for start, stop in itertools.pairwise(index["row_starts"].tolist())]
    masks = {"key_mask": random_mask(len(segments), 70), "row_mask": rand(len(tensors[0])) > 0.2}
    check_packed(backend, tensors, **index, **masks, window=window, mass=mass, mass_rows=int32(halves))
