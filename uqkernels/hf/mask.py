"""The backend's attention mask: a description in O(keys) memory, where transformers builds rows x keys."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils import is_tracing

from uqkernels.engine.transfers import to_host
from uqkernels.ops import _dispatch
from uqkernels.ops._decoding import DecodeStep
from uqkernels.ops.flash import FEWEST_ROWS


@dataclass(frozen=True, eq=False)
class Mask:
    """Which of N key slots each of Q rows sees. The fields mean what they do in `ops.attention`."""

    shape: tuple[int, int, int, int]  # B, 1, Q, N
    dtype: torch.dtype
    device: torch.device
    causal: bool = True
    key_mask: Tensor | None = None
    kv_len: Tensor | None = None
    window: int | None = None
    positions: Tensor | None = None
    offset: int = 0  # the column of the sequence that slot 0 holds, once a sliding cache has evicted
    blocks: Tensor | None = None  # [B, N]: slots that share a number, other than -1, see each other both ways
    window_binds_blocks: bool = False
    # The slots that each sequence fills, where a prefill's `key_mask` and `kv_len` say no more than that.
    filled: tuple[range, ...] | None = None

    ndim = 4

    @functools.cached_property
    def step(self) -> DecodeStep:
        """The launches that the layers with this mask share. Compiled code never asks for it."""
        return DecodeStep()

    def visible(self, start: int = 0, stop: int | None = None) -> Tensor:
        """bool, broadcastable to [B, 1, stop - start, N]: what rows `start` to `stop` see."""
        batch, _, rows, keys = self.shape
        slot = torch.arange(keys, device=self.device)
        seen = slot.new_ones((1, 1, keys), dtype=torch.bool)
        if self.causal:
            length = keys if self.kv_len is None else self.kv_len[:, None]
            own = torch.arange(start, rows if stop is None else stop, device=self.device) + (length - rows)
            own = own.expand(batch, -1)
            near = seen
            if self.window is not None:
                position = slot.expand(batch, keys) if self.positions is None else self.positions
                near = position.gather(1, own)[..., None] - position[:, None] < self.window
            seen = (slot <= own[..., None]) & near
            if self.blocks is not None:
                block = self.blocks.gather(1, own)[..., None]
                same = (block == self.blocks[:, None]) & (block >= 0)
                seen = seen | (same & near if self.window_binds_blocks else same)
        if self.key_mask is not None:
            seen = seen & self.key_mask[:, None]
        return seen[:, None]

    def additive(self) -> Tensor:
        """The mask that eager attention would have been given."""
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return torch.where(self.visible(), zero, torch.finfo(self.dtype).min).expand(self.shape)

    def contiguous(self) -> "Mask":
        return self

    # A model that does its own arithmetic on the mask, in place of calling the backend, gets the eager one.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        match index:  # Gemma 4 keeps only the last rows, which are a mask like this one
            case (batch, heads, slice(step=None, stop=None) as rows, keys) if all(
                isinstance(axis, slice) and axis == slice(None) for axis in (batch, heads, keys)
            ):
                return replace(self, shape=(*self.shape[:2], len(range(self.shape[2])[rows]), self.shape[3]))
        return self.additive()[index]

    def repeat(self, *sizes: Any) -> Tensor:
        return self.additive().repeat(*sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.additive().to(like)
        if (like.dtype, like.device) == (self.dtype, self.device):  # accelerate asks at every module
            return self
        moved = {name: x.to(like.device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **{**moved, "dtype": like.dtype, "device": like.device})  # type: ignore[arg-type]


def _made_by(function: Callable[..., Any], factory: str) -> Any:
    """What `function` closes over, if `masking_utils.<factory>` made it; otherwise None."""
    maker = getattr(masking_utils, factory, None)
    if maker is None or not any(getattr(function, "__code__", 0) is c for c in maker.__code__.co_consts):
        return None
    (cell,) = function.__closure__ or ()
    return cell.cell_contents


def _causal_pattern(function: Callable[..., Any]) -> dict[str, Any] | None:
    """`Mask` fields for causal attention, under at most one window and one set of blocks; otherwise None.

    transformers hands over only a closure. Evaluating it would take rows x keys, so read how it was built.
    """
    if function is masking_utils.causal_mask_function:
        return {}
    if torch.compiler.is_compiling():
        return None
    for join, overlay, name in (
        ("and_masks", "sliding_window_overlay", "window"),
        ("or_masks", "blockwise_overlay", "blocks"),
    ):
        parts: Any = _made_by(function, join) or ()
        for base, extra in (parts, parts[::-1]) if len(parts) == 2 else ():
            value, pattern = _made_by(extra, overlay), _causal_pattern(base)
            if value is not None and pattern is not None and name not in pattern:
                return {**pattern, name: value, "window_binds_blocks": "blocks" in pattern}
    return None


def _in_one_chunk(function: Callable[..., Any], columns: int, chunk: int | None) -> bool:
    """Whether `function` is Llama 4's causal attention in chunks, of which the first holds all the `columns`."""
    if chunk is None or columns > chunk or torch.compiler.is_compiling():
        return False
    overlay, *rest = _made_by(function, "and_masks") or (None,)
    is_chunked = any(getattr(overlay, "__code__", 0) is c for c in masking_utils.chunked_overlay.__code__.co_consts)
    return is_chunked and rest == [masking_utils.causal_mask_function]


def _slots(x: Tensor, offset: int, count: int, fill: int) -> Tensor:
    """Columns `offset` to `offset + count` of x [B, length]."""
    return F.pad(x[:, offset : offset + count], (0, max(0, offset + count - x.shape[1])), value=fill)


def _filled_slots(key_mask: Tensor, kv_len: Tensor | None) -> tuple[range, ...] | None:
    """Each sequence's visible slots, if only padding on the left and an unfilled end are hidden. It waits once."""
    visible, *lengths = to_host(key_mask.bool(), *(() if kv_len is None else (kv_len,)))
    stop = int(lengths[0][0]) if lengths else visible.shape[1]
    firsts = stop - visible[:, :stop].sum(1)
    if not visible[:, :stop].equal(torch.arange(stop) >= firsts[:, None]):
        return None
    return tuple(range(first, stop) for first in firsts.tolist())


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask | Tensor | None:
    """The function registered with `AttentionMaskInterface`."""
    if isinstance(attention_mask, Mask):  # `generate` builds the masks of a static cache ahead of the model
        return attention_mask
    causal = mask_function is not masking_utils.bidirectional_mask_function
    pattern = _causal_pattern(mask_function) if causal else {}
    if pattern is None and _in_one_chunk(mask_function, kv_offset + kv_length, kwargs.get("local_size")):
        pattern = {}
    if pattern is None:
        return masking_utils.eager_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            dtype=dtype, device=device, **kwargs,
        )  # fmt: skip

    key_mask = None if attention_mask is None else _slots(attention_mask, kv_offset, kv_length, 0)
    kv_len = slots = None
    filled = q_offset + q_length - kv_offset
    if causal and (isinstance(filled, Tensor) or filled != kv_length):
        # A static cache. Its masks keep one form, padded or not, so that a compiled step is never retraced.
        kv_len = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(filled)
        if key_mask is None:
            key_mask = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    # One wait for each prefill, as under "sdpa", opens the way to flash attention.
    if key_mask is not None and q_length > 1 and not is_tracing():
        if causal and q_length >= FEWEST_ROWS and _dispatch.is_gpu(key_mask.device):
            slots = _filled_slots(key_mask, kv_len)
            if kv_len is None and slots is not None and not any(own.start for own in slots):
                key_mask = slots = None
        elif kv_len is None and key_mask.all():
            key_mask = None
    if not causal and key_mask is None and kwargs.get("allow_is_bidirectional_skip"):
        return None

    if "blocks" in pattern:
        blocks = pattern.pop("blocks")
        # A lone row has no later key to see, so its block matters only where it overrides the window.
        if q_length > 1 or ("window" in pattern and not pattern["window_binds_blocks"]):
            pattern["blocks"] = _slots(blocks, kv_offset, kv_length, -1)
    shape = (batch_size, 1, q_length, kv_length)
    return Mask(shape, dtype, torch.device(device), causal, key_mask, kv_len, offset=kv_offset, filled=slots, **pattern)
