"""Checks the ops' shapes, dtypes and devices, once for all backends. Nothing here reads a tensor's values.

`csrc/direct_calls.h` lets the usual CPU calls of the short ops skip this module. It may accept nothing that is refused
here, which `tests/ops/test_arguments.py` checks.
"""

import math

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.ops._options import ACTIVATIONS, AttentionOptions, LinearOptions, PackedOptions, key_shape

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _leading(name: str, x: Tensor, *dims: str) -> None:
    """Check the op's first tensor, which sets the sizes and the device for the rest."""
    if x.dim() != len(dims):
        raise InputError(f"{name} must be [{', '.join(dims)}], not {list(x.shape)}")
    if x.dtype not in _FLOATS:
        raise InputError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")


def _matches(name: str, x: Tensor | None, lead: Tensor, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
    if x is None:
        return
    if x.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"{name} must have shape {wanted}, not {list(x.shape)}")
    if x.dtype != dtype:
        raise InputError(f"{name} must be {dtype}, not {x.dtype}")
    if x.device != lead.device:
        raise InputError(f"{name} is on {x.device}, and the other arguments on {lead.device}")


def _softcap(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"softcap must be positive and finite, not {softcap}")


def _length(x: Tensor, dim: int = 0) -> int:
    """The size that `x` implies for the other arguments. `_matches` then refuses a wrong number of dimensions."""
    return x.shape[dim] if x.dim() else 1


def _cache(
    q: Tensor, k: Tensor, v: Tensor | None, block_table: Tensor | None, batch: int, names: tuple[str, str]
) -> tuple[int, int]:
    """Check a dense or paged cache of `batch` sequences against `q` [_, H, ..., D], and return (Hkv, N)."""
    heads, size = q.shape[1], q.shape[-1]
    if k.dim() != 4:
        dims = "B, Hkv, N, D" if block_table is None else "pages, page_size, Hkv, D"
        raise InputError(f"{names[0]} must be [{dims}], not {list(k.shape)}")
    if block_table is not None:
        _matches("block_table", block_table, q, torch.int32, (batch, _length(block_table, -1)))
    shape = (batch if block_table is None else k.shape[0], k.shape[1], k.shape[2], size)
    dtype = k.dtype if k.dtype in _FP8 else q.dtype
    _matches(names[0], k, q, dtype, shape)
    _matches(names[1], v, q, dtype, shape)
    kv_heads, keys = key_shape(k, block_table)
    if kv_heads == 0 or heads % kv_heads:
        raise InputError(f"q's {heads} heads are not a multiple of {names[0]}'s {kv_heads}")
    if size == 0:
        raise InputError("the head size must be at least 1")
    return kv_heads, keys


def _mass(mass: Tensor | None, q: Tensor, lines: int, keys: int) -> None:
    if mass is None:
        return
    _matches("mass", mass, q, torch.float32, (lines, keys), (lines, q.shape[1], keys))
    steps = mass.stride()
    if 0 in steps and mass.numel() and any(n > 1 for step, n in zip(steps, mass.shape, strict=True) if not step):
        raise InputError("mass is added to in place, so it cannot be an expanded view")


def attention(q: Tensor, k: Tensor, v: Tensor | None, o: AttentionOptions) -> None:
    _leading("q", q, "B", "H", "Q", "D")
    batch, heads, rows, _ = q.shape
    _, keys = _cache(q, k, v, o.block_table, batch, ("k", "v"))
    _matches("key_mask", o.key_mask, q, torch.bool, (batch, keys))
    _matches("kv_len", o.kv_len, q, torch.int32, (batch,))
    _mass(o.mass, q, batch, keys)
    _matches("row_weight", o.row_weight, q, torch.float32, (batch, rows))
    _matches("positions", o.positions, q, torch.int32, (batch, keys))
    _matches("sinks", o.sinks, q, torch.float32, (heads,))
    _softcap(o.softcap)
    if o.window is not None and (o.window < 1 or not o.causal):
        raise InputError(f"window must be at least 1, with causal=True; got {o.window}, causal={o.causal}")


def packed_attention(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions) -> None:
    _leading("q", q, "T", "H", "D")
    rows, heads, size = q.shape
    batch = _length(k_cache if o.block_table is None else o.block_table)
    kv_heads, keys = _cache(q, k_cache, v_cache, o.block_table, batch, ("k_cache", "v_cache"))
    _matches("k", k, q, q.dtype, (rows, kv_heads, size))
    _matches("v", v, q, q.dtype, (rows, kv_heads, size))
    segments = _length(o.sequence)
    _matches("sequence", o.sequence, q, torch.int32, (segments,))
    _matches("row_starts", o.row_starts, q, torch.int32, (segments + 1,))
    _matches("prefix_len", o.prefix_len, q, torch.int32, (segments,))
    _matches("key_mask", o.key_mask, q, torch.bool, (segments, keys))
    _matches("row_mask", o.row_mask, q, torch.bool, (rows,))
    _matches("positions", o.positions, q, torch.int32, (rows,))
    _matches("sinks", o.sinks, q, torch.float32, (heads,))
    lines = segments if o.mass_rows is None else _length(o.mass_rows)
    _matches("mass_rows", o.mass_rows, q, torch.int32, (lines, 2))
    _mass(o.mass, q, lines, keys)
    _softcap(o.softcap)
    if o.mass is None and o.mass_rows is not None:
        raise InputError("mass_rows was given without a mass to add to")
    if o.window is not None and o.window < 1:
        raise InputError(f"window must be at least 1, not {o.window}")
    if o.max_rows is not None and o.max_rows < 0:
        raise InputError(f"max_rows cannot be negative; got {o.max_rows}")


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    attention(q, k, None, o)
    _matches("lse", lse, q, torch.float32, q.shape[:3])
    if o.mass is None:
        raise InputError("attention_mass needs a mass to add to")


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> None:
    _leading("scores", scores, "B", "N")
    _matches("eligible", eligible, scores, torch.bool, scores.shape)
    if not 0 <= ratio <= 1:
        raise InputError(f"ratio must be between 0 and 1, not {ratio}")


def token_stats(logits: Tensor, targets: Tensor | None) -> None:
    _leading("logits", logits, "rows", "V")
    _matches("targets", targets, logits, torch.int64, logits.shape[:1])
    if logits.shape[1] == 0:
        raise InputError("the vocabulary is empty")


def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> None:
    _leading("hidden", hidden, "rows", "K")
    _leading("weight", weight, "V", "K")
    _matches("weight", weight, hidden, hidden.dtype, (len(weight), hidden.shape[1]))
    _matches("targets", targets, hidden, torch.int64, hidden.shape[:1])
    _matches("bias", bias, hidden, hidden.dtype, weight.shape[:1])
    _softcap(softcap)
    if weight.numel() == 0:
        raise InputError(f"weight is empty: {list(weight.shape)}")


def linear(x: Tensor, weight: Tensor, o: LinearOptions) -> None:
    _leading("x", x, "rows", "K")
    _leading("weight", weight, "N", "K")
    (rows, width), outputs = x.shape, len(weight)
    _matches("weight", weight, x, weight.dtype if x.dtype == torch.float32 else x.dtype, (outputs, width))
    _matches("gate", o.gate, x, weight.dtype, (outputs, width))
    for name, size in (("bias", outputs), ("gate_bias", outputs), ("norm_weight", width), ("norm_bias", width)):
        _matches(name, getattr(o, name), x, x.dtype, (size,))
    _matches("residual", o.residual, x, x.dtype, (rows, outputs))
    if weight.numel() == 0:
        raise InputError(f"weight is empty: {list(weight.shape)}")
    if o.activation not in (None, *ACTIVATIONS):
        raise InputError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {o.activation!r}")
    if o.gate is None and o.gate_bias is not None:
        raise InputError("gate_bias was given without a gate")
    if o.norm not in (None, "rms", "layer"):
        raise InputError(f"norm must be None, 'rms' or 'layer', not {o.norm!r}")
    if (o.norm is None) != (o.norm_weight is None) or (o.norm is None and o.norm_bias is not None):
        raise InputError("norm and norm_weight must be given together, and norm_bias only with them")
    if not 0 <= o.eps < math.inf:
        raise InputError(f"eps must be finite and not negative, not {o.eps}")


def beam_rerank(confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None) -> None:
    _leading("confidence", confidence, "B", "beams", "T")
    _matches("span_ids", span_ids, confidence, torch.int32, confidence.shape)
    _matches("valid", valid, confidence, torch.bool, confidence.shape[:2])
    if reduce not in ("min", "mean"):
        raise InputError(f"reduce must be 'min' or 'mean', not {reduce!r}")
    if confidence.shape[1] == 0:
        raise InputError("there must be at least one beam")
    if math.isnan(threshold):
        raise InputError("the threshold is NaN")
