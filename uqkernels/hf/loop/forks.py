"""The beams of a search, as forks of their prompts on the loop's cache. Reordering them copies no key."""

from typing import Any

import torch
from torch import Tensor

from uqkernels.engine.segments import PassOptions
from uqkernels.hf.observe.prompt import RecordedPrompt, repeat


class Forks:
    """`count` continuations of each prompt, of up to `steps` tokens. Row `b * count + i` is prompt b's fork i."""

    def __init__(self, prompt: RecordedPrompt, count: int, steps: int) -> None:
        self._runner, self.ids = prompt.cache.runner, repeat(prompt.ids, count)
        self._sequences = [own.fork() for own in prompt.cache.sequences for _ in range(count)]
        self._runner.memory.reserve(len(self._sequences) * steps)

    def feed(self, tokens: Tensor, *, states: bool = False) -> tuple[Tensor, Any]:
        """Append `tokens` [rows, 1]. Returns logits [rows, 1, V], and with `states` the head's input."""
        options, columns = PassOptions(state_layers=(-1,) if states else ()), [self.ids.shape[1]] * len(tokens)
        stepped = self._runner.step(self._sequences, columns, tokens[:, 0], options)
        self.ids = torch.cat([self.ids, tokens], dim=1)
        return stepped.logits[:, None], stepped.states

    def reorder(self, parents: Tensor) -> None:
        """Row r becomes a fork of row `parents[r]`."""
        self.ids, self._sequences = self.ids[parents], [self._sequences[row].fork() for row in parents.tolist()]

    def cache_bytes(self) -> int:
        cache = self._runner.memory.cache
        return cache.capacity * cache.slot_bytes
