"""`attn_implementation="uqkernels"`.

The backend keeps no state between forward passes. Whoever wants to watch or redirect attention passes a `Tap` to the
model under the keyword `TAP`, which transformers hands down to every attention call. So a tap belongs to one forward
pass: other threads never see it, and `torch.compile` takes its tensors as plain inputs.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from uqkernels import ops
from uqkernels.errors import UnsupportedError
from uqkernels.hf.arguments import unknown_argument
from uqkernels.hf.mask import Mask, make_mask
from uqkernels.ops import _decoding, _dispatch
from uqkernels.ops._options import AttentionOptions

NAME = "uqkernels"
TAP = "uqkernels_tap"

# The slow path takes its rows in pieces whose mask, or whose scores, hold about this many elements.
_PIECE = 1 << 24


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Whether our own kernels run on `device`. Elsewhere the ops are plain PyTorch, and SDPA is much faster."""
    return _dispatch.triton_runs(device) if _dispatch.is_gpu(device) else device.type == "cpu"


@dataclass(eq=False, slots=True)  # Not frozen, which would make it several times slower to build.
class Call:
    """One layer's attention: q [B, H, Q, D] against k and v [B, Hkv, N, D]."""

    layer: int | None
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask | Tensor
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    dropout: float = 0.0

    def obstacle(self) -> str | None:
        """Why the kernels cannot run this call, or None. Bidirectional blocks are left to `run`."""
        if not isinstance(self.mask, Mask):
            return "a custom attention mask"
        if self.bias is not None:
            return "a position bias"
        if self.dropout:
            return "attention dropout (call model.eval())"
        if self.q.dtype == torch.float64:
            return "float64"
        if self.v.shape[-1] != self.q.shape[-1]:
            return "values and keys of different sizes"
        if torch.is_grad_enabled() and (self.q.requires_grad or self.k.requires_grad or self.v.requires_grad):
            return "gradients"
        return None

    def run(self, mass: Tensor | None = None, row_weight: Tensor | None = None) -> Tensor:
        """The output, [B, H, Q, D]. `mass` needs a call with no obstacle and no blocks."""
        q, mask = self.q, self.mask
        if not isinstance(mask, Mask):
            return self._run_in_pytorch()
        repeatable = self.sinks is None and row_weight is None and self.bias is None and not self.dropout
        repeatable = repeatable and not torch.compiler.is_compiling() and mask.shape[2] == 1
        if repeatable:
            tensors = (q, self.k, self.v) if mass is None else (q, self.k, self.v, mass)
            if (out := mask.step.repeat(self.scale, self.softcap, *tensors)) is not None:
                return out
        if mass is None:
            if mask.blocks is not None or self.obstacle() is not None:
                return self._run_in_pytorch()
            if not torch.compiler.is_compiling() and mask.filled is not None:
                return self._run_without_padding(mask)
            if not mask.causal or not has_kernels(q.device):  # Encoders and vision towers gain nothing from them.
                return self._run_in_pytorch()
        if repeatable and _decoding.applies(q):
            options = AttentionOptions(
                self.scale, mask.causal, mask.key_mask, mask.kv_len, mass,
                window=mask.window, positions=mask.positions, softcap=self.softcap,
            )  # fmt: skip
            return mask.step.attention(q, self.k, self.v, options)
        return ops.attention(
            q, self.k, self.v,
            key_mask=mask.key_mask, kv_len=mask.kv_len, causal=mask.causal, scale=self.scale,
            window=mask.window, positions=mask.positions, softcap=self.softcap, sinks=self.sinks,
            mass=mass, row_weight=row_weight,
        )  # fmt: skip

    def _run_without_padding(self, mask: Mask) -> Tensor:
        """A prefill, with each sequence cut to its own slots. That needs no mask, so flash attention can take it."""
        batch, heads, rows, size = self.q.shape
        out, first = None, 0
        for slots, alike in itertools.groupby(mask.filled or ()):
            count, real, keys = len(list(alike)), min(rows, len(slots)), slice(slots.start, slots.stop)
            own, first = slice(first, first + count), first + count
            plain = Mask((count, 1, real, len(slots)), mask.dtype, mask.device, window=mask.window)
            q, k, v = self.q[own, :, rows - real :], self.k[own, :, keys], self.v[own, :, keys]
            part = replace(self, q=q, k=k, v=v, mask=plain).run() if real else q
            if (count, real) == (batch, rows):
                return part
            out = self.q.new_zeros(batch, rows, heads, size).transpose(1, 2) if out is None else out
            out[own, :, rows - real :] = part
        assert out is not None
        return out

    def _run_in_pytorch(self) -> Tensor:
        batch, heads, rows, _ = self.q.shape
        keys, mask = self.k.shape[2], self.mask
        fused = self.softcap is None and self.sinks is None
        if fused and self.bias is None and isinstance(mask, Mask):
            if not mask.causal:
                return self._sdpa(self.q, None if mask.key_mask is None else mask.visible())
            extras = (mask.key_mask, mask.kv_len, mask.window, mask.blocks)
            if rows in (1, keys) and all(extra is None for extra in extras):
                return self._sdpa(self.q, None, is_causal=rows > 1)

        step = max(1, _PIECE // (batch * keys * (1 if fused else heads)))
        pieces = []
        for start in range(0, rows, step):
            q, bias = self.q[:, :, start : start + step], self._rows(start, min(rows, start + step))
            pieces.append(self._sdpa(q, bias) if fused else self._eager(q, bias))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)

    def _rows(self, start: int, stop: int) -> Tensor:
        """The additive mask of rows `start` to `stop`, position bias included."""

        def cut(x: Tensor) -> Tensor:
            return (x if x.shape[-2] == 1 else x[..., start:stop, :])[..., : self.k.shape[2]]

        mask = self.mask.visible(start, stop) if isinstance(self.mask, Mask) else cut(self.mask)
        bias = self.q.new_zeros(()) if self.bias is None else cut(self.bias)
        if mask.dtype == torch.bool:
            return torch.where(mask, bias, torch.finfo(self.q.dtype).min).to(self.q.dtype)
        return (mask + bias).to(self.q.dtype)

    def _per_head(self) -> tuple[Tensor, Tensor]:
        group = self.q.shape[1] // self.k.shape[1]
        if group == 1:
            return self.k, self.v
        return self.k.repeat_interleave(group, dim=1), self.v.repeat_interleave(group, dim=1)

    def _sdpa(self, q: Tensor, mask: Tensor | None, is_causal: bool = False) -> Tensor:
        # On CUDA, `enable_gqa` leads to the unfused kernel wherever flash attention declines: with a mask, in float32,
        # and on older GPUs.
        grouped = mask is None and (not q.is_cuda or (q.element_size() == 2 and has_kernels(q.device)))
        k, v = (self.k, self.v) if grouped else self._per_head()
        return F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, is_causal, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )

    def received(self, rows: range) -> Tensor:
        """float32 [H, N]: the attention that each key gets from `rows` of the first sequence, under any mask."""
        k, heads, keys = self._per_head()[0], self.q.shape[1], self.k.shape[2]
        total, step = self.q.new_zeros(heads, keys, dtype=torch.float32), max(1, _PIECE // (heads * keys))
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            total += self._weights(self.q[:, :, start:stop], k, self._rows(start, stop))[0].sum(1)
        return total

    def _eager(self, q: Tensor, bias: Tensor) -> Tensor:
        k, v = self._per_head()
        return F.dropout(self._weights(q, k, bias).to(v.dtype), self.dropout) @ v

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
        scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * self.scale
        if self.softcap is not None:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = scores + bias
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
        return scores.softmax(-1)[..., : k.shape[2]]


class Tap(Protocol):
    def attend(self, call: Call) -> Tensor:
        """Stand in for `call.run()`."""


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The function registered with `AttentionInterface`. Returns [B, Q, H, D], and no weights."""
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            'the "uqkernels" backend stores no attention weights: read `Answer.image_attention`, '
            'or load the model with attn_implementation="eager"'
        )
    if (unknown := unknown_argument(module, kwargs, attention_mask)) is not None:
        raise UnsupportedError(
            f'{type(module).__name__} gives its attention the argument {unknown!r}, which the "uqkernels" backend '
            'cannot honour: load this model with attn_implementation="eager"'
        )
    if not query.dtype == key.dtype == value.dtype:  # under autocast, the rotation leaves q and k in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    mask, (batch, _, rows, size) = attention_mask, query.shape
    if mask is None:  # where there is a mask, it already holds the window
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        shape = (batch, 1, rows, key.shape[2])
        mask = Mask(shape, query.dtype, query.device, causal, window=sliding_window if causal else None)
    elif isinstance(mask, Mask) and mask.shape != (batch, 1, rows, key.shape[2]):
        mask = mask.additive()  # the model has reshaped its heads, and counts on broadcasting
    scale = size**-0.5 if scaling is None else scaling
    layer = getattr(module, "layer_idx", None)
    call = Call(layer, query, key, value, mask, scale, softcap, s_aux, position_bias, dropout)
    tap = kwargs.get(TAP)
    out = call.run() if tap is None else tap.attend(call)
    return out.transpose(1, 2).contiguous(), None


# `uqkernels/__init__.py` imports this module as soon as `transformers.modeling_utils` has been imported. So none of
# our modules that this one imports may import that, or it would be found half imported.
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
