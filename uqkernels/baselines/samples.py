"""Further answers to the same questions, for the methods that measure how much such answers differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uqkernels.hf.loop.sampling import Samples, sample
from uqkernels.scoring.batches.batch import Batch


@dataclass(frozen=True, kw_only=True)
class SamplingMethod:
    """The base of the methods that sample. Each sets the defaults that its authors use.

    Attributes:
        top_k: sample among this many of the likeliest tokens, or with 0 among all.
        repetition_penalty: None means the checkpoint's, which is the one that the greedy answer was given with.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float | None = None

    def draw(self, batch: Batch, inputs: Any, seeds: Sequence[int], count: int, **options: Any) -> Samples:
        """`count` answers to each prompt of `inputs`, within the batch's bounds on length."""
        options |= {"top_k": self.top_k, "top_p": self.top_p, **batch.length_options}
        if self.repetition_penalty is not None:
            options["repetition_penalty"] = self.repetition_penalty
        return sample(batch.loaded.model, inputs, seeds, count, self.temperature, **options)

    def shared_samples(self, batch: Batch, count: int) -> Samples:
        """`count` answers to each question, with their middle layer's states. Equal settings share the same ones."""
        seeds = [question.seed for question in batch.questions]
        middle = max(batch.loaded.model.config.get_text_config(decoder=True).num_hidden_layers // 2, 1)
        key = ("samples", count, self.temperature, self.top_k, self.top_p, self.repetition_penalty)
        return batch.shared(key, lambda: self.draw(batch, batch.inputs(), seeds, count, state_layer=middle))
