"""`attention` for the layers of one decode step on a GPU, at the least cost to the host.

Checking the arguments, choosing tiles, allocating temporaries and going through Triton's JIT take the host several
times as long as a call of SDPA. But the layers of a step all have the same shapes. So only the first layer does that
work, and the others repeat its launches on their own tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from uqkernels.ops import _dispatch, _library, flash
from uqkernels.ops._options import AttentionOptions
from uqkernels.ops.operators import attention


def applies(q: Tensor) -> bool:
    """Whether this is an eager call on a GPU. Anything that traces or watches PyTorch must see the operator itself."""
    return _library._unwatched((q,)) and _dispatch.is_gpu(q.device)


class DecodeStep:
    """Keeps the launches and the temporaries of calls that have one row and the same mask, on one stream."""

    def __init__(self) -> None:
        self._repeats: dict[tuple[float, float | None, bool], list[tuple[Any, Callable[..., Tensor]]]] = {}

    def repeat(self, scale: float, softcap: float | None, *tensors: Tensor) -> Tensor | None:
        """`out` for q, k, v and perhaps a mass, if `attention` has had tensors like them. Otherwise None."""
        for alike, repeat in self._repeats.get((scale, softcap, len(tensors) == 3), ()):
            if alike(*tensors) and _aligned(*tensors):
                return repeat(*tensors)
        return None

    def attention(self, q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> Tensor:
        """`out`, as from `ops.attention`. From call to call, only `scale`, `softcap` and `mass` may differ in `o`."""
        tensors, triton = (q, k, v) if o.mass is None else (q, k, v, o.mass), _dispatch.load("triton")
        elsewhere = q.is_cuda and q.get_device() != torch.cuda.current_device()
        if elsewhere or not _aligned(q, k, v) or k.dtype != q.dtype or not q.numel() or not k.numel():
            return attention.operator(None, q, k, v, *o)[0]
        attention.check(q, k, v, o)
        if (repeat := flash.decoding_kernel(q, k, v, o)) is not None:
            out = repeat(q, k, v)
        elif triton is not None and triton.unsupported("attention", q) is None:
            out, repeat = triton.repeatable_attention(q, k, v, o)
        else:
            return attention.operator(None, q, k, v, *o)[0]
        # One call in C++ compares every tensor's type, device, dtype, shape and strides, as for `torch.compile`.
        guards: Any = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._repeats.setdefault((o.scale, o.softcap, o.mass is None), []).append((guards.check, repeat))
        return out


def _aligned(q: Tensor, k: Tensor, v: Tensor, mass: Tensor | None = None) -> bool:
    """The kernels are compiled for 16-byte loads of all but the mass."""
    return not (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16
