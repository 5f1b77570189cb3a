"""`project_heads`: all of a decoder layer that comes before its attention. The fused layers use it on a GPU.

It is an operator, so that whatever watches PyTorch sees its write to the cache. It is not public, and checks nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.ops import _dispatch, _library
from uqkernels.ops._options import HeadsOptions

# In the order of `HeadsOptions`.
_OPTIONS = (
    "Tensor norm_weight, float eps, Tensor q_weight, Tensor k_weight, Tensor v_weight, "
    "Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, Tensor? q_norm, Tensor? k_norm, float head_eps, "
    "Tensor cos, Tensor sin, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots"
)


def reference(x: Tensor, o: HeadsOptions) -> tuple[Tensor, Tensor, Tensor]:
    size, rows = o.k_cache.shape[-1], F.rms_norm(x.float(), x.shape[1:], o.norm_weight.float(), o.eps)

    def heads(weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight.float(), None if bias is None else bias.float()).view(len(x), -1, size)

    def rotated(y: Tensor, norm: Tensor | None) -> Tensor:
        y = y if norm is None else F.rms_norm(y, (size,), norm.float(), o.head_eps)
        low, high = y.chunk(2, -1)
        return (y * o.cos[:, None] + torch.cat([-high, low], -1) * o.sin[:, None]).to(x.dtype)

    q, k = rotated(heads(o.q_weight, o.q_bias), o.q_norm), rotated(heads(o.k_weight, o.k_bias), o.k_norm)
    v, kept = heads(o.v_weight, o.v_bias).to(x.dtype), o.slots >= 0
    o.k_cache[o.slots[kept], 0], o.v_cache[o.slots[kept], 0] = k[kept], v[kept]
    return q, k, v


def _outputs(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    o = HeadsOptions(*rest)
    size = o.k_cache.shape[-1]
    return tuple(x.new_empty(len(x), len(weight) // size, size) for weight in (o.q_weight, o.k_weight, o.v_weight))


@_library.operator(f"(Tensor x, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", _outputs)
def project_heads(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`x` [T, K] to q [T, H, D], and k and v [T, Hkv, D], which are also written to the cache."""
    options = HeadsOptions(*rest)
    return _dispatch.run("project_heads", "triton", x, options) if _dispatch.is_gpu(x.device) else reference(x, options)
