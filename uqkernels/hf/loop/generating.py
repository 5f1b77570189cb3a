"""What `generate()` would answer, written on the loop wherever that knows the model and the options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria, MaxTimeCriteria

from uqkernels.engine import loop
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.graphs import CAPTURING
from uqkernels.engine.trace import Trace
from uqkernels.errors import UQKernelsError
from uqkernels.hf.loop.handover import Handover, Prefilled
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.observe import tracing


class _AsGenerate:
    """A `Chooser` that makes the calls that `generate()` makes, so the same seed gives the same tokens."""

    def __init__(self, prefilled: Prefilled, streamer: Any) -> None:
        self._samples, self._streamer = prefilled.config.do_sample, streamer
        # The loop itself knows the limit on length.
        self._criteria = [own for own in prefilled.criteria if type(own) is not MaxLengthCriteria]
        has_end = any(hasattr(own, "eos_token_id") for own in self._criteria)
        self._padding = prefilled.config._pad_token_tensor if has_end and len(prefilled.logits) > 1 else None
        self._no = self._done = prefilled.logits.new_zeros(len(prefilled.logits), dtype=torch.bool)

    def choose(self, ids: Tensor, logits: Tensor, scores: Tensor) -> Sequence[Tensor]:
        with CAPTURING:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1)
        if self._padding is not None:
            tokens = torch.where(self._done, self._padding, tokens)
        ids, ended = torch.cat([ids, tokens[:, None]], 1), self._no
        for criterion in self._criteria:
            self._done = self._done | (stops := criterion(ids, None))
            ended = ended if isinstance(criterion, MaxTimeCriteria | MaxLengthCriteria) else ended | stops
        return tokens, self._done, ended

    def accept(self, *chosen: Tensor) -> list[bool | None]:
        tokens, done, ended = chosen
        if self._streamer is not None:
            self._streamer.put(tokens)
        return [bool(own) if stops else None for stops, own in zip(done.tolist(), ended.tolist(), strict=True)]


def _finish(prefilled: Prefilled, streamer: Any, closes: bool) -> loop.Generation:
    generation = prefilled.start(_AsGenerate(prefilled, streamer), closes)
    loop.finish(prefilled.runner, generation)
    if streamer is not None:
        streamer.end()
    return generation


def generate_trace(
    model: Any, anatomy: Anatomy, spec: CaptureSpec, exact: bool | None = None, masks: bool = True, /, **arguments: Any
) -> Trace:
    """The answers to `generate()`'s `arguments`. `exact` says which replay follows, and `masks` whether any does."""
    handover = Handover(model, anatomy, spec, exact=bool(exact) and masks)
    if (prefilled := handover.generate(**arguments)) is None:
        return tracing.trace_generation(handover.recorder, handover.output, exact)
    return prefilled.trace(_finish(prefilled, arguments.get("streamer"), closes=bool(exact)))


def unscored(model: Any, copies: int = 1, **arguments: Any) -> Prefilled | None:
    """For answers that need no score. None where the loop cannot take over, as under another attention backend."""
    try:
        return Handover(model, examine(model), CaptureSpec(()), runs_on=False, copies=copies).generate(**arguments)
    except UQKernelsError:  # What cannot be scored may still be generated.
        return None


def generate_unscored(model: Any, **arguments: Any) -> loop.Generation | None:
    """None as for `unscored`."""
    prefilled = unscored(model, **arguments)
    return None if prefilled is None else _finish(prefilled, arguments.get("streamer"), closes=False)
