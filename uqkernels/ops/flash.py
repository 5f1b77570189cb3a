"""Hands attention with no hidden key to a library's kernel. Only `backend=None` comes here.

FlashAttention 3, 4 or 2 is used if it is installed, and otherwise PyTorch's own. cuDNN's comes last, although SDPA
may prefer it, because it builds a plan for each new length and prompts seldom have the same length twice. We call
PyTorch's two through their operators, because SDPA does not return the log-sum-exp, which `attention_mass` needs.
"""

import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from uqkernels.errors import UnsupportedError
from uqkernels.ops import _dispatch
from uqkernels.ops._options import AttentionOptions

# Their tiles hold 64 or more rows of one head. Below that ours, which fold a group's heads, waste less.
FEWEST_ROWS = 64
_LARGEST_GRID_AXIS = 65535

_Kernel = Callable[[Tensor, Tensor, Tensor, AttentionOptions], tuple[Tensor, Tensor]]


class _Package(NamedTuple):
    name: str
    module: str  # the one that only this package has
    home: str  # of `flash_attn_func`
    majors: Container[int]  # of the compute capabilities on which it is the fastest that is installed


# FlashAttention 4 installs under `flash_attn`, but has none of the names that version 2 puts there.
_PACKAGES = (
    _Package("flash-attn-3", "flash_attn_interface", "flash_attn_interface", (9,)),
    _Package("flash-attn-4", "flash_attn.cute", "flash_attn.cute", (9, 10, 11)),
    _Package("flash-attn", "flash_attn.flash_attn_interface", "flash_attn", range(8, 100)),
)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:  # The package is there, and lacks something of its own.
            raise
        return False


def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


@functools.cache
def _installed(device: torch.device, prefill: bool = True) -> tuple[str, _Kernel] | None:
    """The best package for this GPU. Versions 3 and 4 are tuned for many rows, and so take only prefills."""
    for package in _PACKAGES if prefill else _PACKAGES[-1:]:
        try:
            if _is_installed(package.module) and _major(device) in package.majors:
                return package.name, _as_kernel(importlib.import_module(package.home).flash_attn_func)
        except (ImportError, AttributeError) as error:  # Usually a build for another version of PyTorch.
            warnings.warn(f"{package.name} does not load, so it is not used: {error}", stacklevel=2)
    return None


def _as_kernel(function: Callable[..., Any]) -> _Kernel:
    # With no dropout, either keyword gives the log-sum-exp. The first builds of version 3 always return it.
    asking = dict.fromkeys({"return_lse", "return_attn_probs"} & inspect.signature(function).parameters.keys(), True)

    def kernel(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
        tokens_first = (x.transpose(1, 2) for x in (q, k, v))
        out, lse, *_ = function(*tokens_first, softmax_scale=o.scale, causal=o.causal, **asking)
        return out.transpose(1, 2), lse

    return kernel


@functools.cache
def _capable(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def provider() -> str | None:
    """Whose kernels take a prefill on the current GPU: a package's name, "pytorch", or None with no GPU for them."""
    if not torch.cuda.is_available() or not _capable(device := torch.device("cuda", torch.cuda.current_device())):
        return None
    return found[0] if (found := _installed(device)) else "pytorch"


def _pytorch_flash(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    # Unlike SDPA, this operator aligns the diagonal bottom right; `causal_lower_right` relies on that too.
    return torch._scaled_dot_product_flash_attention(q, k, v, is_causal=o.causal, scale=o.scale)[:2]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse, *_ = operator(q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=o.causal, scale=o.scale)
    return out, lse.reshape(q.shape[:3])


def _choose(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> _Kernel | None:
    # Version 4 has kernels for larger heads on some GPUs only.
    if found := _installed(q.device, q.shape[2] >= FEWEST_ROWS and q.shape[3] <= 128):
        return found[1]
    grouped = q.shape[1] != k.shape[1]
    # Asked as if not causal, since SDPA refuses the alignment that we want.
    if cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, grouped)):
        return _pytorch_flash
    # cuDNN aligns the diagonal top left. While decoding, it would build a plan for every token.
    suits = q.shape[2] >= FEWEST_ROWS and (not o.causal or q.shape[2] == k.shape[2])
    usable = suits and cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, o.causal, grouped))
    return _cudnn if usable else None


def _aligned(x: Tensor) -> bool:
    """These kernels load 16 bytes at a time, and do not check that they can."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in outer)


def unsupported(op: str, *args: Any) -> str | None:
    if op != "attention":
        return "it has only attention"
    return f"it is for {FEWEST_ROWS} rows or more" if args[0].shape[2] < FEWEST_ROWS else _obstacle(*args)


def _obstacle(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> str | None:
    batch, heads, rows, size = q.shape
    if o.key_mask is not None or o.kv_len is not None or o.block_table is not None:
        return "it cannot hide keys"
    if o.window is not None and (o.positions is not None or o.window < k.shape[2]):
        return "it has no window"
    if o.softcap is not None or o.sinks is not None or not o.scale > 0:
        return "it takes plain scores with a positive scale"
    if o.causal and rows > k.shape[2]:
        return "some rows see no key"
    if q.element_size() != 2 or k.dtype != q.dtype or size % 8 or size > 256 or max(batch, heads) > _LARGEST_GRID_AXIS:
        return "it takes 16-bit inputs, a head size that is a multiple of 8 up to 256, and 65535 sequences"
    if not (_aligned(q) and _aligned(k) and _aligned(v)):
        return "it needs each vector dense and on a 16-byte boundary"
    if not _capable(q.device):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None if _choose(q, k, v, o) else "PyTorch's flash and cuDNN attention both decline"


def decoding_kernel(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> Callable[..., Tensor] | None:
    """A function `(q, k, v) -> out` for one row with no mass and tensors like these, or None."""
    kernel = None if o.mass is not None or _obstacle(q, k, v, o) else _choose(q, k, v, o)
    o = o._replace(causal=False)  # The last row sees every key.
    return kernel and (lambda q, k, v: kernel(q, k, v, o)[0])


def attention(q: Tensor, k: Tensor, v: Tensor, o: AttentionOptions) -> tuple[Tensor, Tensor]:
    kernel = _choose(q, k, v, o)
    if kernel is None:
        raise UnsupportedError("PyTorch's flash and cuDNN attention both decline these tensors")
    out, lse = kernel(q, k, v, o)
    if o.mass is not None:
        _dispatch.run("attention_mass", None, q, k, lse, o)
    return out, lse
