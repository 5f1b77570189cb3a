"""Inputs for `packed_attention`, and its comparison with the oracle."""

import itertools

import torch

from tests.ops import oracle
from tests.ops.attention_cases import assert_mass, int32
from tests.ops.harness import assert_accurate, rand, randn


def packed_inputs(segments, kv_heads=2, group=2, keys=90, size=64, dtype=torch.float32, batch=2):
    """The five tensors and the three index arguments, for segments given as (rows, sequence, prefix length)."""
    rows, sequence, prefix_len = zip(*segments, strict=True)
    q = 2 * randn(sum(rows), kv_heads * group, size, dtype=dtype, seed=1)
    own = [randn(sum(rows), kv_heads, size, dtype=dtype, seed=seed) for seed in (6, 7)]
    cache = [randn(batch, kv_heads, keys, size, dtype=dtype, seed=seed) for seed in (2, 3)]
    starts = [0, *itertools.accumulate(rows)]
    return [q, *own, *cache], {
        "row_starts": int32(starts),
        "sequence": int32(sequence),
        "prefix_len": int32(prefix_len),
    }


def poison_unseen(q, k, v, k_cache, v_cache, options):
    """Fill every key and value that no row sees, cached or not, with NaN and infinities, in place."""
    table = options.get("block_table")
    caches = (k_cache, v_cache) if table is not None else (k_cache.transpose(1, 2), v_cache.transpose(1, 2))
    unseen, unseen_rows = torch.ones(caches[0].shape[:2], dtype=torch.bool), torch.ones(len(q), dtype=torch.bool)
    for _, b, slots, rows in oracle.packed_seen(q, k_cache, **options).values():
        unseen_rows[rows] = False
        if slots:
            j, page_size = torch.tensor(slots), k_cache.shape[1]
            unseen[(b, j) if table is None else (table[b, j // page_size].long(), j % page_size)] = False
    poison = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=q.dtype)[torch.arange(q.shape[2]) % 3]
    for x, where in zip((k, v, *caches), (unseen_rows, unseen_rows, unseen, unseen), strict=True):
        x[where] = poison


def check_packed(backend, tensors, *, mass="summed", layout=torch.clone, **options):
    """`mass` is "summed", "per head" or None; `layout` lays the mass out in memory."""
    poison_unseen(*tensors, options)
    exact, single = (oracle.packed_attention(*tensors, dtype, **options) for dtype in (torch.float64, torch.float32))
    dtype = tensors[0].dtype
    plain = single if dtype == torch.float32 else oracle.packed_attention(*tensors, dtype, **options)
    lines, heads, keys = exact[2].shape
    start = rand(lines, heads, keys, seed=5) if mass == "per head" else rand(lines, keys, seed=5)
    got_mass = layout(start) if mass else None
    out, lse = backend("packed_attention", *tensors, mass=got_mass, return_lse=True, **options)
    assert out.is_contiguous()
    assert_accurate(out, exact[0], plain[0], "out")
    assert_accurate(lse, exact[1], single[1], "lse")
    if mass:
        assert_mass(got_mass, start, exact[2], single[2])
    return out, lse, got_mass
