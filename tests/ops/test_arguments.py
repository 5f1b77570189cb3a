"""Wrong shapes, dtypes and values are refused by name before any kernel can read them."""

import math

import pytest
import torch

from uqkernels.errors import InputError


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


VALID = {
    "attention": {"q": zeros(2, 4, 3, 16), "k": zeros(2, 2, 9, 16), "v": zeros(2, 2, 9, 16)},
    "packed_attention": {
        "q": zeros(5, 4, 16),
        "k": zeros(5, 2, 16),
        "v": zeros(5, 2, 16),
        "k_cache": zeros(2, 2, 9, 16),
        "v_cache": zeros(2, 2, 9, 16),
        "row_starts": zeros(4, dtype=torch.int32),
        "sequence": zeros(3, dtype=torch.int32),
        "prefix_len": zeros(3, dtype=torch.int32),
    },
    "topk_mask": {"scores": zeros(2, 9), "eligible": zeros(2, 9, dtype=torch.bool), "ratio": 0.5},
    "token_stats": {"logits": zeros(2, 9)},
    "linear_token_stats": {"hidden": zeros(2, 16), "weight": zeros(9, 16)},
    "linear": {"x": zeros(2, 16), "weight": zeros(9, 16)},
    "beam_rerank": {
        "confidence": zeros(2, 3, 4),
        "span_ids": zeros(2, 3, 4, dtype=torch.int32),
        "threshold": 0.0,
    },
}

WRONG = [
    ("attention", "q", zeros(4, 3, 16)),
    ("attention", "q", zeros(2, 3, 3, 16)),
    ("attention", "q", zeros(2, 4, 3, 16, dtype=torch.float64)),
    ("attention", "k", zeros(1, 2, 9, 16)),
    ("attention", "k", zeros(2, 2, 9, 8)),
    ("attention", "k", zeros(2, 2, 9, 16, dtype=torch.float16)),
    ("attention", "v", zeros(2, 2, 8, 16)),
    ("attention", "key_mask", zeros(2, 8, dtype=torch.bool)),
    ("attention", "key_mask", zeros(2, 9)),
    ("attention", "kv_len", zeros(1, dtype=torch.int32)),
    ("attention", "kv_len", zeros(2, dtype=torch.int64)),
    ("attention", "mass", zeros(2, 8)),
    ("attention", "mass", zeros(2, 2, 9)),
    ("attention", "mass", zeros(2, 9, dtype=torch.float16)),
    ("attention", "mass", zeros(1, 9).expand(2, 9)),
    ("attention", "row_weight", zeros(2, 2)),
    ("attention", "positions", zeros(2, 3, dtype=torch.int32)),
    ("attention", "window", 0),
    ("attention", "softcap", 0.0),
    ("attention", "sinks", zeros(2)),
    ("attention", "block_table", zeros(1, 4, dtype=torch.int32)),
    ("attention", "block_table", zeros(2, 4, dtype=torch.int64)),
    ("packed_attention", "q", zeros(1, 4, 5, 16)),
    ("packed_attention", "q", zeros(5, 3, 16)),
    ("packed_attention", "k", zeros(4, 2, 16)),
    ("packed_attention", "v", zeros(5, 4, 16)),
    ("packed_attention", "k_cache", zeros(2, 9, 16)),
    ("packed_attention", "k_cache", zeros(2, 2, 9, 16, dtype=torch.float16)),
    ("packed_attention", "v_cache", zeros(2, 2, 8, 16)),
    ("packed_attention", "row_starts", zeros(3, dtype=torch.int32)),
    ("packed_attention", "row_starts", [0, 1, 2, 5]),
    ("packed_attention", "sequence", zeros(3, dtype=torch.int64)),
    ("packed_attention", "sequence", zeros(dtype=torch.int32)),
    ("packed_attention", "prefix_len", zeros(2, dtype=torch.int32)),
    ("packed_attention", "prefix_len", None),
    ("packed_attention", "max_rows", -1),
    ("packed_attention", "key_mask", zeros(2, 9, dtype=torch.bool)),
    ("packed_attention", "row_mask", zeros(5)),
    ("packed_attention", "positions", zeros(3, 9, dtype=torch.int32)),
    ("packed_attention", "window", 0),
    ("packed_attention", "softcap", math.inf),
    ("packed_attention", "sinks", zeros(2)),
    ("packed_attention", "block_table", zeros(4, dtype=torch.int32)),
    ("packed_attention", "mass", zeros(2, 9)),
    ("packed_attention", "mass", zeros(1, 9).expand(3, 9)),
    ("packed_attention", "mass_rows", zeros(3, dtype=torch.int32)),
    ("packed_attention", "mass_rows", zeros(3, 2, dtype=torch.int32)),
    ("topk_mask", "scores", zeros(9)),
    ("topk_mask", "eligible", zeros(2, 8, dtype=torch.bool)),
    ("topk_mask", "ratio", 1.5),
    ("topk_mask", "ratio", math.nan),
    ("token_stats", "logits", zeros(2, 9, dtype=torch.int32)),
    ("token_stats", "targets", zeros(1, dtype=torch.int64)),
    ("token_stats", "targets", zeros(2)),
    ("linear_token_stats", "weight", zeros(9, 15)),
    ("linear_token_stats", "weight", zeros(9, 16, dtype=torch.bfloat16)),
    ("linear_token_stats", "weight", zeros(0, 16)),
    ("linear_token_stats", "bias", zeros(8)),
    ("linear_token_stats", "softcap", -1.0),
    ("linear", "x", zeros(2, 16, dtype=torch.float64)),
    ("linear", "weight", zeros(9, 15)),
    ("linear", "weight", zeros(1, 16, 16, dtype=torch.bfloat16)),
    ("linear", "weight", zeros(0, 16)),
    ("linear", "bias", zeros(9, dtype=torch.bfloat16)),
    ("linear", "gate", zeros(9, 16, dtype=torch.float16)),
    ("linear", "gate_bias", zeros(9)),
    ("linear", "residual", zeros(2, 8)),
    ("linear", "residual", zeros(1, 9)),
    ("linear", "activation", "tanh"),
    ("linear", "norm", "rms"),
    ("linear", "norm_weight", zeros(16)),
    ("linear", "norm_bias", zeros(16)),
    ("linear", "eps", -1.0),
    ("beam_rerank", "span_ids", zeros(2, 3, 3, dtype=torch.int32)),
    ("beam_rerank", "span_ids", zeros(2, 3, 4)),
    ("beam_rerank", "valid", zeros(2, 2, dtype=torch.bool)),
    ("beam_rerank", "reduce", "max"),
    ("beam_rerank", "threshold", math.nan),
]


@pytest.mark.parametrize(("op", "name", "value"), WRONG, ids=[f"{op}-{name}" for op, name, _ in WRONG])
def test_refused_by_name(backend, op, name, value):
    with pytest.raises(InputError, match=rf"\b{name}\b"):
        backend(op, **{**VALID[op], name: value})


@pytest.mark.parametrize("lse", [zeros(2, 4, 2), zeros(2, 4, 3, dtype=torch.float16)], ids=["shape", "dtype"])
def test_wrong_lse(backend, lse):
    with pytest.raises(InputError, match="lse"):
        backend("attention_mass", zeros(2, 4, 3, 16), zeros(2, 2, 9, 16), lse, zeros(2, 9))
