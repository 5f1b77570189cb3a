"""The cache that the loop runs on, with the CUDA graphs that hold its addresses.

On a GPU a model keeps one from call to call, so that its graphs serve again. On a CPU each call has its own.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from uqkernels.engine.cache import KeyCache
from uqkernels.engine.graphs import Graphs
from uqkernels.hf.models.anatomy import Anatomy

_KEPT_SHARE = 8  # A model keeps a cache of up to an eighth of its GPU's memory. A larger one goes with its call.
_FEWEST_SLOTS = 2048  # on a GPU, where growing costs the graphs


class Memory:
    """A cache and its graphs.

    Attributes:
        graphs: None where nothing is captured.
        fixed: a server has sized the cache, which must not grow.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, captures: bool = True) -> None:
        self.device, self.dtype, self.cache, self.fixed = device, dtype, KeyCache(), False
        self.graphs = Graphs() if captures and device.type == "cuda" else None
        self._captured_for: tuple[int, Any] | None = None
        self._last_stream: Any = None

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """For one thread at a time, whose work on the device follows that of the thread before."""
        with self.cache.lock, contextlib.ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stream = torch.cuda.current_stream()
                if self._last_stream not in (None, stream):
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def graphs_for(self, weights: Any) -> Graphs | None:
        """Without any that were captured on another cache, or when the decoder was not as `weights` describes it."""
        if self.graphs is not None and self._captured_for != (self.cache.moves, weights):
            if self._captured_for is not None:
                self.graphs.clear()
            self._captured_for = (self.cache.moves, weights)
            if not self.fixed and self.is_too_large(self.cache.capacity * self.cache.slot_bytes):  # It has grown.
                for decoder in [decoder for decoder, own in _KEPT.items() if own is self]:
                    forget_memory(decoder)
        return self.graphs

    def is_too_large(self, nbytes: int) -> bool:
        return nbytes > torch.cuda.mem_get_info(self.device)[1] / _KEPT_SHARE

    def reserve(self, slots: int) -> None:
        with self.using():
            self.cache.reserve(max(slots, _FEWEST_SLOTS) if self.graphs and not self.cache.capacity else slots)


_KEPT: weakref.WeakKeyDictionary[nn.Module, Memory] = weakref.WeakKeyDictionary()


def forget_memory(decoder: nn.Module) -> None:
    """What the model keeps is freed once no call uses it."""
    _KEPT.pop(decoder, None)


def kept_memory(anatomy: Anatomy) -> Memory:
    """The model's own on a GPU, and otherwise a new one."""
    device, dtype = anatomy.device, anatomy.model.get_input_embeddings().weight.dtype
    memory = _KEPT.get(anatomy.decoder)
    if memory is None or (memory.device, memory.dtype) != (device, dtype):
        forget_memory(anatomy.decoder)
        memory = Memory(device, dtype)
        if memory.graphs is not None:
            _KEPT[anatomy.decoder] = memory
    return memory


def memory_for(anatomy: Anatomy, slots: int, slot_bytes: int) -> Memory:
    """One in which `slots` more tokens have room."""
    memory = kept_memory(anatomy)
    missing = 0 if memory.graphs is None else slots - memory.cache.free
    if missing > 0 and (memory.fixed or memory.is_too_large((memory.cache.capacity + missing) * slot_bytes)):
        memory = Memory(memory.device, memory.dtype, captures=not memory.fixed)
    memory.reserve(slots)
    return memory
