"""The checks in C++ must accept the usual calls, and nothing that the checks in Python refuse."""

import pytest
import torch

from tests.ops.harness import assert_same_bits, rand, randn
from uqkernels import ops
from uqkernels.errors import InputError
from uqkernels.ops import _dispatch, _extension, _library

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


SHARED = {"scale": 0.3, "window": 5, "softcap": 4.0, "sinks": rand(4), "return_lse": True}
ROWS = {"q": randn(2, 4, 3, 16), "key_mask": rand(2, 10) > 0.2, "kv_len": int32(10, 7), "row_weight": rand(2, 3)}
SEGMENTS = {
    "q": randn(5, 4, 16), "k": randn(5, 2, 16), "v": rand(5, 2, 16), "max_rows": 3,
    "row_starts": int32(0, 3, 4, 5), "sequence": int32(0, 1, 1), "prefix_len": int32(9, 4, 10),
    "key_mask": rand(3, 10) > 0.2, "row_mask": rand(5) > 0.2, "positions": int32(9, 10, 11, 4, 10),
}  # fmt: skip
DENSE, PAGES, TABLE = randn(2, 2, 2, 10, 16), randn(2, 4, 5, 2, 16), int32([0, 1], [3, 2])
POSITIONS = (9 * rand(2, 10)).int()
CALLS = {
    "attention": {**SHARED, **ROWS, "k": DENSE[0], "v": DENSE[1], "mass": rand(2, 10), "positions": POSITIONS},
    "attention, paged": {**SHARED, **ROWS, "k": PAGES[0], "v": PAGES[1], "block_table": TABLE, "mass": rand(2, 4, 10)},
    "packed_attention": {**SHARED, **SEGMENTS, "k_cache": DENSE[0], "v_cache": DENSE[1], "mass": rand(3, 4, 10)},
    "packed_attention, paged": {
        **SEGMENTS, "k_cache": PAGES[0], "v_cache": PAGES[1], "block_table": TABLE,
        "mass": rand(2, 10), "mass_rows": int32([0, 2], [4, 5]), "return_lse": True,
    },
    "token_stats": {"logits": randn(3, 50), "targets": torch.tensor([1, 2, 3])},
    "topk_mask": {"scores": randn(2, 9), "eligible": rand(2, 9) > 0.3, "ratio": 0.5},
    "beam_rerank": {
        "confidence": rand(2, 3, 4), "span_ids": (3 * rand(2, 3, 4)).int() - 1,
        "threshold": 0.3, "reduce": "mean", "valid": rand(2, 3) > 0.2,
    },
}  # fmt: skip


def outcome(call, arguments):
    """The results and the mass, or the refusal."""
    mass = {name: x.clone() for name, x in arguments.items() if name == "mass" and x is not None}
    try:
        result = getattr(ops, call.split(",")[0])(**{**arguments, **mass})
    except InputError as error:
        return str(error)
    return [x for x in (*(result if isinstance(result, tuple) else [result]), *mass.values()) if x is not None]


def variations(value):
    if not isinstance(value, torch.Tensor):
        return [] if isinstance(value, bool | str) else [type(value)(number) for number in (-1, 0, 2)]
    shorter = [value.narrow(dim, 0, size) for dim, n in enumerate(value.shape) for size in (0, n - 1)]
    dtypes = (torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
    return [*shorter, value[None], value[0], *(value.to(dtype) for dtype in dtypes)]


@pytest.mark.parametrize("call", CALLS)
def test_the_usual_calls_skip_python(backend, monkeypatch, call):
    if not hasattr(_extension.kernels, "__file__"):
        pytest.skip("an emulated build has only the kernels")
    monkeypatch.delattr(_dispatch.OPS[call.split(",")[0]], "operator")
    assert not isinstance(outcome(call, CALLS[call]), str)


@pytest.mark.parametrize("call", CALLS)
def test_both_routes_agree_on_every_change_to_one_argument(backend, monkeypatch, call):
    changed = [{**CALLS[call], name: other} for name, value in CALLS[call].items() for other in variations(value)]
    direct = [outcome(call, arguments) for arguments in changed]
    monkeypatch.setattr(_library, "direct", lambda *_: None)
    for first, arguments in zip(direct, changed, strict=True):
        second = outcome(call, arguments)
        if isinstance(second, str):
            assert first == second
        else:
            assert_same_bits(first, second)
            assert [x.stride() for x in first if x.numel()] == [x.stride() for x in second if x.numel()]
    assert {type(one) for one in direct} == {str, list}
