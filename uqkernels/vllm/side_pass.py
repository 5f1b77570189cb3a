"""A side pass as it travels from the scheduler to the workers, the values that come back, and its bounds on memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.engine.transfers import Fetch
from uqkernels.errors import UnsupportedError
from uqkernels.vllm.jobs import Job
from uqkernels.vllm.settings import EngineSettings

LOGIT_ROWS = 256  # the most rows whose logits are held at once
_MOST_SUMS = 1 << 24  # the most float32 sums of attention and of states in one pass


@dataclass(frozen=True)
class SidePass:
    """Segments that continue the cached tokens of `jobs`, which all have the same LoRA adapter or none.

    Attributes:
        options: with `state_layers`, the states are summed over each range of `mass_rows`, as the attention is.
        compare_keys: also measure how far the rows' keys are from those in the cache.
    """

    jobs: Sequence[Job]
    segments: Sequence[Segment]
    options: PassOptions
    compare_keys: bool = False

    @classmethod
    def of(cls, jobs: Sequence[Job], segments: Sequence[Segment], *others: Any) -> "SidePass":
        """With only those of `jobs` that the segments continue."""
        places = {index: place for place, index in enumerate(dict.fromkeys(own.sequence for own in segments))}
        return cls(
            [jobs[i] for i in places], [replace(own, sequence=places[own.sequence]) for own in segments], *others
        )


class PassValues(NamedTuple):
    """The fields of a `Reading` for all the segments of a pass, and then the drift of its keys."""

    entropy: Tensor
    logprob: Tensor
    logsumexp: Tensor
    likeliest: Tensor
    candidate_logprob: Tensor
    mass: Tensor
    states: Tensor
    drift: Tensor  # [2, ranks, rows], in the first layer and in the last: see `LayerCache.drift`

    def readings(self, segments: Sequence[Segment]) -> list[Reading]:
        asked_by = (*["predicting"] * 4, "candidates", "mass_rows", "mass_rows")
        pieces = (
            values.split([len(getattr(segment, field)) if len(values) else 0 for segment in segments])
            for values, field in zip(self, asked_by, strict=False)
        )
        return list(map(Reading._make, zip(*pieces, strict=True)))


@dataclass(frozen=True)
class PassOutcome:
    """What a worker returns as soon as it has launched a pass: its values on their way to the host, or an error."""

    fetch: Fetch | None = None
    error: str | None = None

    def wait(self) -> PassValues:
        if self.fetch is None:
            raise UnsupportedError(self.error)
        return PassValues(*self.fetch.wait())

    def arrived(self) -> "PassOutcome":
        """The same after the wait, when it holds nothing of the device and can go to another process."""
        return self if self.fetch is None else PassOutcome(Fetch(*self.wait()))


class PassLimits:
    """How large a pass may be, and the memory that the largest takes beyond that of one of vLLM's own steps."""

    def __init__(self, vllm_config: Any) -> None:
        self._model, self._text = vllm_config.model_config, vllm_config.model_config.hf_text_config
        self.step_rows = vllm_config.scheduler_config.max_num_batched_tokens
        self.longest_segment = EngineSettings.read(vllm_config).rows(vllm_config)

    @property
    def extra_bytes(self) -> int:
        hidden, size = self._text.hidden_size, self._model.dtype.itemsize
        # An uncompiled MLP holds its two projections, the activation and their product.
        row = (4 * getattr(self._text, "intermediate_size", 4 * hidden) + 8 * hidden) * size
        # The sums, our kernel's own sums for each head, and the copy that is cut to the keys.
        sums = 3 * _MOST_SUMS * torch.float32.itemsize
        # A soft cap, or gathering the ranks' parts, copies the logits twice.
        logits = 3 * LOGIT_ROWS * self._text.vocab_size * size
        return sums + logits + max(self.longest_segment - self.step_rows, 0) * row

    def split(
        self, jobs: Sequence[Job], segments: Sequence[Segment], options: PassOptions
    ) -> Iterator[Sequence[Segment]]:
        """`segments` in order, in groups that each fit a pass. A segment that does not is a group of its own."""
        # A pass that keeps states is not compiled, so its rows take more memory than those of a step.
        most_rows = min(self.longest_segment, self.step_rows // (2 if options.state_layers else 1))
        heads = self._text.num_attention_heads * (len(options.mass_layers) if options.mass_by_head else 1)
        states = len(options.state_layers) * self._text.hidden_size
        first = rows = lines = keys = 0
        for index, segment in enumerate(segments):
            own_lines, own_keys = len(segment.mass_rows), jobs[segment.sequence].cached
            rows, lines, keys = rows + len(segment), lines + own_lines, max(keys, own_keys)
            sums = lines * (heads * keys + states) + (index - first + 1) * keys  # the last is for the key mask
            if index > first and (rows > most_rows or sums > _MOST_SUMS):
                yield segments[first:index]
                first, rows, lines, keys = index, len(segment), own_lines, own_keys
        if segments:
            yield segments[first:]
