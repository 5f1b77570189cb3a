"""Moving the keys of a prefill from transformers' cache into the loop's."""

from dataclasses import replace

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from uqkernels.engine.cache import CachedSequence
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.hf.loop.calling import Calling
from uqkernels.hf.loop.memory import Memory, memory_for
from uqkernels.hf.loop.runner import Runner, RunnerBatch
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt


def offsets_of(prompt: RecordedPrompt) -> np.ndarray:
    """[B, axes], as in `CachedSequence`. New tokens count on from the prompt's last position. It waits once."""
    (last,) = to_host(prompt.positions[..., -1])
    return last.reshape(-1, len(prompt.ids)).T.numpy() - (prompt.length - 1)


@torch.no_grad()
def adopt(
    anatomy: Anatomy, prompt: RecordedPrompt, room: int = 0, memory: Memory | None = None, keep: bool = False
) -> RecordedPrompt:
    """`prompt` on the loop's cache, with `room` for more tokens. Unless told to `keep` it, the old cache is emptied."""
    layers = [layer for layer in anatomy.attention_layers if layer not in anatomy.shared_keys]
    present = np.ones((len(prompt.ids), prompt.length), dtype=bool)
    for line, layout in zip(present, prompt.layouts, strict=True):
        line[list(layout.padding)] = False
    if memory is None:
        slot_bytes = sum(x[0, :, 0].nbytes for layer in layers for x in prompt.cached(layer, prompt.length)[:2])
        memory = memory_for(anatomy, int(present.sum()) + room, slot_bytes)
    offsets = offsets_of(prompt)
    with memory.using():
        memory.reserve(int(present.sum()) + room)
        sequences = [CachedSequence(memory.cache, *own) for own in zip(present, offsets, strict=True)]
        slots = to_device(np.concatenate([own.slots for own in sequences]).clip(min=0), prompt.ids.device, torch.int64)
        for layer in layers:
            k, v = (x.transpose(0, 1).flatten(1, 2) for x in prompt.cached(layer, prompt.length)[:2])
            memory.cache.store(layer, slots, k, v)
            if not keep and isinstance(held := prompt.cache.layers[layer], DynamicLayer):
                held.keys = held.values = None  # now, so that the keys are never held twice
    runner = Runner(anatomy, Calling.of(anatomy, prompt), memory)
    return replace(prompt, cache=RunnerBatch(memory.cache, sequences, runner), evicted={})
