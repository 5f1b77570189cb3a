"""Further answers to the same questions, for the methods that measure how much such answers differ."""

from collections.abc import Sequence
from typing import Any

from uqkernels.baselines.batch import Batch
from uqkernels.hf.branches.sampling import Samples, sample

SAMPLES = 5


def draw(batch: Batch, inputs: Any, seeds: Sequence[int], count: int, temperature: float, **options: Any) -> Samples:
    """`count` answers to each prompt of `inputs`, within the batch's bounds on length."""
    return sample(batch.loaded.model, inputs, seeds, count, temperature, **batch.length_options, **options)


def shared_samples(batch: Batch, count: int, temperature: float) -> Samples:
    """`count` answers to each question, with their middle layer's states. Methods that ask alike get the same ones."""
    seeds = [question.seed for question in batch.questions]
    middle = max(batch.loaded.model.config.get_text_config(decoder=True).num_hidden_layers // 2, 1)
    key = ("samples", count, temperature)
    return batch.shared(key, lambda: draw(batch, batch.inputs(), seeds, count, temperature, state_layer=middle))
