"""The CPU kernels with their weights bound to them, for fused layers. Nothing here checks its arguments."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from uqkernels.ops import _extension
from uqkernels.ops._extension import DTYPES, instruction_set
from uqkernels.ops._options import ACTIVATIONS, AttentionOptions, PackedOptions

# In the order of `Activation` in csrc/interface.h.
_ACTIVATIONS = {name: code for code, name in enumerate((None, *ACTIVATIONS))}
_PANEL = 16
# The numbers of rows at which `linear` is known to beat BLAS on a plain float32 weight. With AVX-512 it has been timed
# only in an earlier form, which was faster than MKL at 55 rows and slower at 287.
_LINEAR_ROWS: dict[str | None, range] = {"avx2": range(1, sys.maxsize), "avx512": range(2, 161)}


def beats_blas(rows: int) -> bool:
    return rows in _LINEAR_ROWS.get(instruction_set(), ())


def can_bind(weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `BoundLinear` reads these tensors as `F.linear` does."""
    tensors = (weight,) if bias is None else (weight, bias)
    plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)
    dense = plain and weight.dim() == 2 and weight.numel() > 0 and weight.stride(1) == 1
    return dense and (bias is None or bias.shape == weight.shape[:1])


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
    _extension.kernels.narrow(weight, panels, inexact, compare, DTYPES[panels.dtype], torch.get_num_threads())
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
            DTYPES[weights[0].dtype],
        )  # fmt: skip

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, K] -> [rows, width], for at least one row."""
        out = x.new_empty((x.shape[0], self.width))
        _extension.kernels.linear(x, out, residual, *self._arguments, DTYPES[x.dtype], torch.get_num_threads())
        return out


def split_heads(
    projected: Tensor, cos: Tensor, sin: Tensor, q_norm: Norm, k_norm: Norm, q: Tensor, k: Tensor, v: Tensor
) -> None:
    """Normalise and rotate each head of `projected`, and write it to `q`, or to the last slots of `k` or `v`.

    Nothing is checked. `SplitHeads` in csrc/interface.h has the shapes.
    """
    eps, threads = float(q_norm.eps), torch.get_num_threads()
    _extension.kernels.split_heads(projected, cos, sin, q_norm.weight, k_norm.weight, q, k, v, eps, threads)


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
        self._stack, self._widths = (
            _extension.kernels.LayerStack(given),
            (layers[0].project.width, layers[0].expand.width),
        )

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
