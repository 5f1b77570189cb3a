"""The `cpu` backend. This module allocates the results and calls the C++ in `csrc/`, which copies no input."""

import functools
import importlib
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from uqkernels.ops._options import ACTIVATIONS, AttentionOptions, LinearOptions, PackedOptions

# Imported after torch, so that it joins PyTorch's OpenMP threads and starts none of its own.
_C: Any
try:
    _C, _missing = importlib.import_module("uqkernels.ops._C"), ""
except ImportError as error:
    _C, _missing = None, f"the C++ extension is not available ({error})"

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}

# In the order of `Activation` in csrc/interface.h.
_ACTIVATIONS = {name: code for code, name in enumerate((None, *ACTIVATIONS))}
_PANEL = 16
# The numbers of rows at which `linear` is known to beat BLAS on a plain float32 weight. With AVX-512 it has been timed
# only in an earlier form, which was faster than MKL at 55 rows and slower at 287.
_LINEAR_ROWS: dict[str | None, range] = {"avx2": range(1, sys.maxsize), "avx512": range(2, 161)}


def instruction_set() -> str | None:
    """The kernels in use ("avx512", "avx2", "neon" or "portable"), or None where they are not built."""
    return None if _C is None else _C.instruction_set


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"uqkernels: {_missing}, so the CPU runs the slower PyTorch reference. "
        "Install a C++17 compiler, then install uqkernels again.",
        RuntimeWarning,
        stacklevel=2,
    )


def unsupported(op: str, first: Tensor, *rest: object) -> str | None:
    if not first.is_cpu:
        return f"the tensors are on {first.device}"
    if _C is None:
        _warn_once()
        return _missing
    return None


def _attend(q: Tensor, k: Tensor, v: Tensor | None, out: Tensor | None, lse: Tensor, o: AttentionOptions) -> None:
    _C.attention(
        q, k, v, out, lse, o.key_mask, o.kv_len, o.mass, o.row_weight, o.positions, o.sinks, o.block_table,
        None, None, None, None, None, None,
        float(o.scale), float(o.softcap or 0), o.causal, o.window or 0,
        _DTYPES[q.dtype], _DTYPES[k.dtype], torch.get_num_threads(),
    )  # fmt: skip


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    out = q.new_empty_strided((batch, heads, rows, size), (rows * heads * size, size, heads * size, 1))
    lse = q.new_empty((batch, heads, rows), dtype=torch.float32)
    _attend(q, k, v, out, lse, o)
    return out, lse


def attention_mass(q: Tensor, k: Tensor, lse: Tensor, o: AttentionOptions) -> None:
    _attend(q, k, None, None, lse, o)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, o: PackedOptions
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _C.attention(
        q, k_cache, v_cache, out, lse, o.key_mask, o.prefix_len, o.mass, None, o.positions, o.sinks, o.block_table,
        k, v, o.row_starts, o.sequence, o.row_mask, o.mass_rows,
        float(o.scale), float(o.softcap or 0), True, o.window or 0,
        _DTYPES[q.dtype], _DTYPES[k_cache.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return out, lse


def topk_mask(scores: Tensor, eligible: Tensor, ratio: float) -> Tensor:
    mask = eligible.new_empty(eligible.shape)
    _C.topk_mask(scores, eligible, mask, float(ratio), _DTYPES[scores.dtype], torch.get_num_threads())
    return mask


def _empty_stats(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    entropy = x.new_empty(x.shape[0], dtype=torch.float32)
    return entropy, torch.empty_like(entropy), torch.empty_like(entropy)


def token_stats(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    stats = _empty_stats(logits)
    _C.token_stats(logits, targets, *stats, _DTYPES[logits.dtype], torch.get_num_threads())
    return stats


def linear_token_stats(
    hidden: Tensor, weight: Tensor, targets: Tensor | None, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    stats = _empty_stats(hidden)
    _C.linear_token_stats(
        hidden, weight, targets, bias, *stats, float(softcap or 0), _DTYPES[hidden.dtype], torch.get_num_threads()
    )
    return stats


def beats_blas(rows: int) -> bool:
    return rows in _LINEAR_ROWS.get(instruction_set(), ())


def suits_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `BoundLinear` can take the place of `F.linear` for these tensors, and is faster."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        beats_blas(x.shape[:-1].numel())
        and all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
        and weight.dim() == 2
        and weight.numel() > 0
        and weight.stride(1) == 1
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
    )


def packed(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A float32 `weight` [N, K] in a 16-bit `dtype`, in the order in which the kernel reads it: [panels, K, 16].

    The result is None if any value is not exact in that dtype.
    """
    count = 2 * math.ceil(len(weight) / (2 * _PANEL))
    panels = weight.new_empty((count, weight.shape[1], _PANEL), dtype=dtype)
    return panels if _narrow(weight, panels, compare=False) else None


def is_packed(weight: Tensor, panels: Tensor) -> bool:
    """Whether `panels`, which `packed` made from a weight of this shape, hold every value that `weight` has now."""
    return _narrow(weight, panels, compare=True)


def _narrow(weight: Tensor, panels: Tensor, compare: bool) -> bool:
    inexact = weight.new_zeros(1, dtype=torch.bool)
    _C.narrow(weight, panels, inexact, compare, _DTYPES[panels.dtype], torch.get_num_threads())
    return not inexact


class Norm(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    centre: bool = False  # True for LayerNorm, and False for RMSNorm


class BoundLinear:
    """The `linear` kernel with all its arguments but the rows. It checks nothing, so that a call costs microseconds.

    Up to three `weights` with `outputs` outputs each multiply the same rows, and their results lie side by side. If
    `gated` there are two: a gate, and the weight whose result it multiplies. They have one dtype, and either all or
    none are `packed`.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outputs: Sequence[int],
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        norm, unused = norm or Norm(), 3 - len(weights)
        self.width = outputs[0] if gated else sum(outputs)
        self.packed = weights[0].dim() == 3
        self._arguments = (
            norm.weight, norm.bias, *weights, *[None] * unused, *biases, *[None] * unused,
            float(norm.eps), norm.centre, _ACTIVATIONS[activation], gated, *outputs, *[0] * unused,
            _DTYPES[weights[0].dtype],
        )  # fmt: skip

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, K] -> [rows, width], for at least one row."""
        out = x.new_empty((x.shape[0], self.width))
        _C.linear(x, out, residual, *self._arguments, _DTYPES[x.dtype], torch.get_num_threads())
        return out


def linear(x: Tensor, weight: Tensor, o: LinearOptions) -> Tensor:
    weights, biases = ([weight], [o.bias]) if o.gate is None else ([o.gate, weight], [o.gate_bias, o.bias])
    norm = Norm(o.norm_weight, o.norm_bias, o.eps, o.norm == "layer")
    product = BoundLinear(weights, biases, [len(weight)] * len(weights), norm, o.activation, o.gate is not None)
    return product(x, o.residual)


def split_heads(
    projected: Tensor, cos: Tensor, sin: Tensor, q_norm: Norm, k_norm: Norm, q: Tensor, k: Tensor, v: Tensor
) -> None:
    """Normalise and rotate each head of `projected`, and write it to `q`, or to the last slots of `k` or `v`.

    Nothing is checked. `SplitHeads` in csrc/interface.h has the shapes.
    """
    eps, threads = float(q_norm.eps), torch.get_num_threads()
    _C.split_heads(projected, cos, sin, q_norm.weight, k_norm.weight, q, k, v, eps, threads)


class BoundLayer(NamedTuple):
    """A decoder layer in float32: four products, with the rotation and the attention after the first."""

    project: BoundLinear
    mix: BoundLinear
    expand: BoundLinear
    contract: BoundLinear
    q_norm: Norm
    k_norm: Norm
    scale: float


class LayerStack:
    """Decoder layers of one shape, any run of which takes one call. Nothing is checked."""

    def __init__(self, layers: Sequence[BoundLayer]) -> None:
        given = [
            (
                *(own._arguments for own in layer[:4]),
                layer.q_norm.weight,
                layer.k_norm.weight,
                layer.q_norm.eps,
                layer.scale,
            )
            for layer in layers
        ]
        # The C++ keeps addresses. These aliases keep that memory, even if a parameter is given other data.
        self._weights = tree_map_only(Tensor, Tensor.detach, given)
        self._stack, self._widths = _C.LayerStack(given), (layers[0].project.width, layers[0].expand.width)

    def run(
        self,
        first: int,
        pages: Sequence[tuple[Tensor, Tensor, Tensor | None, int]],
        x: Tensor,
        rotation: tuple[Tensor, Tensor],
        slots: Tensor,
        o: AttentionOptions | PackedOptions,
    ) -> None:
        """Change `x` [T, hidden] in place, by one layer from `first` on for each of `pages`.

        Those are a layer's keys, values, mass and window. `Pass` in csrc/interface.h has the shapes. With
        `AttentionOptions`, each row is a sequence of its own, which reads its own key from the cache.
        """
        rows, (_, _, kv_heads, size) = len(x), pages[0][0].shape
        projected, expanded = (x.new_empty(rows, width) for width in self._widths)
        heads = self._widths[0] // size - 2 * kv_heads
        q, k, v = projected.view(rows, -1, size).split_with_sizes([heads, kv_heads, kv_heads], 1)
        attended, lse = x.new_empty(rows, heads * size), x.new_empty(rows, heads)
        attention: tuple[Tensor | None, ...]
        if isinstance(o, PackedOptions):
            own = (k, v, o.row_starts, o.sequence, o.row_mask, o.mass_rows)
            attention = (q, attended, lse, o.key_mask, o.prefix_len, o.positions, o.block_table, *own)
        else:
            attention = (q[:, :, None], attended, lse[..., None], None, o.kv_len, None, o.block_table, *[None] * 6)
        self._stack.run(first, pages, x, projected, expanded, *rotation, slots, *attention, torch.get_num_threads())


def beam_rerank(
    confidence: Tensor, span_ids: Tensor, threshold: float, reduce: str, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    batch, beams, _ = confidence.shape
    results = (
        confidence.new_empty(batch, dtype=torch.int64),
        confidence.new_empty(batch, dtype=torch.bool),
        confidence.new_empty((batch, beams), dtype=torch.float32),
    )
    _C.beam_rerank(
        confidence, span_ids, valid, *results,
        float(threshold), reduce == "mean", _DTYPES[confidence.dtype], torch.get_num_threads(),
    )  # fmt: skip
    return results
