"""Inputs for the two attention ops, and their comparison with the oracle."""

import pytest
import torch

from tests.ops import oracle
from tests.ops.harness import assert_accurate, rand, randn

# One row, a few and many: each backend has a different path for each.
every_row_count = pytest.mark.parametrize("rows", [1, 5, 70], ids="{}rows".format)


def inputs(batch=2, kv_heads=2, group=2, rows=1, keys=90, size=64, dtype=torch.float32):
    """q, k and v. The scores have a spread of about 2: under flat attention a wrong mask would pass."""
    q = 2 * randn(batch, kv_heads * group, rows, size, dtype=dtype, seed=1)
    return q, *(randn(batch, kv_heads, keys, size, dtype=dtype, seed=seed) for seed in (2, 3))


def random_mask(batch, keys, hidden=0.5):
    return rand(batch, keys, seed=4) >= hidden


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def poison_unseen(q, k, v, options):
    """Fill every slot of the caches that no row sees with NaN and infinities, in place."""
    table = options.get("block_table")
    caches = (k, v) if table is not None else (k.transpose(1, 2), v.transpose(1, 2))
    unseen = torch.ones(caches[0].shape[:2], dtype=torch.bool)
    for b, sequence in enumerate(oracle.seen_keys(q, k, **options)):
        slots = torch.tensor(sorted(set().union(*sequence)), dtype=torch.int64)
        where = (b, slots) if table is None else (table[b, slots // k.shape[1]].long(), slots % k.shape[1])
        unseen[where] = False
    poison = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=k.dtype)[torch.arange(k.shape[3]) % 3]
    for cache in caches:
        cache[unseen] = poison


def _fresh_mass(q, k, options, per_head):
    keys = oracle.key_count(k, **options)
    return rand(len(q), q.shape[1], keys, seed=5) if per_head else rand(len(q), keys, seed=5)


def assert_mass(got, start, exact, plain):
    if got.dim() == 2:
        exact, plain = exact.sum(1), plain.sum(1)
    assert_accurate(got, start + exact, start + plain, "mass")
    assert torch.equal(got[exact == 0], start[exact == 0]), "a key that no row sees gained mass"


def check_attention(backend, q, k, v, *, mass="summed", layout=torch.clone, **options):
    """`mass` is "summed", "per head" or None; `layout` lays the mass out in memory."""
    poison_unseen(q, k, v, options)
    start = _fresh_mass(q, k, options, mass == "per head")
    got_mass = layout(start) if mass else None
    out, lse = backend("attention", q, k, v, mass=got_mass, return_lse=True, **options)
    exact = oracle.attention(q, k, v, torch.float64, **options)
    single = oracle.attention(q, k, v, torch.float32, **options)
    plain = single if q.dtype == torch.float32 else oracle.attention(q, k, v, q.dtype, **options)
    assert_accurate(out, exact[0], plain[0], "out")
    assert_accurate(lse, exact[1], single[1], "lse")
    if mass:
        assert_mass(got_mass, start, exact[2], single[2])
    return out, lse


def check_attention_mass(backend, q, k, v, *, mass="summed", layout=torch.clone, **options):
    poison_unseen(q, k, v, options)
    start = _fresh_mass(q, k, options, mass == "per head")
    got = layout(start)
    _, lse, exact = oracle.attention(q, k, v, torch.float64, **options)
    backend("attention_mass", q, k, layout(lse.float()), got, **options)
    assert_mass(got, start, exact, oracle.attention(q, k, v, torch.float32, **options)[2])


both_ops = pytest.mark.parametrize("check", [check_attention, check_attention_mass], ids=["fused", "from_lse"])
