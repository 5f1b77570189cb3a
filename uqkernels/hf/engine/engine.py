"""Running a side pass through a transformers model.

The model's own decoder gets the packed rows as one sequence, with their original positions and with no cache. A
tap then answers each layer's attention call from the cache that generation filled.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels.hf.backend import TAP
from uqkernels.hf.engine import head
from uqkernels.hf.engine.crossing import cross_pass
from uqkernels.hf.engine.graphs import CompiledPasses
from uqkernels.hf.engine.inputs import decoder_inputs
from uqkernels.hf.engine.linear import few_row_products
from uqkernels.hf.engine.tap import NothingLeftToCompute, PassTap, WholeSequenceTap
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prefill import image_in_the_cache
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.passes.packing import PackedSegments
from uqkernels.passes.planning import in_passes
from uqkernels.passes.segments import PassOptions, Reading, Segment

_NOTHING_MORE = PassOptions()


@dataclass(frozen=True)
class TransformersEngine:
    """A `passes.segments.Engine` for the batch that one prefill put in the cache.

    `max_rows` bounds the activations that a pass holds. More rows than that take several passes. With `compiled`,
    a pass that suits it runs from a CUDA graph. Nothing here waits for the device.
    """

    anatomy: Anatomy
    prompt: RecordedPrompt
    max_rows: int = 8192
    compiled: CompiledPasses | None = None

    @torch.no_grad()
    def run(self, segments: Sequence[Segment], options: PassOptions = _NOTHING_MORE) -> list[Reading]:
        anatomy, prompt = self.anatomy, self.prompt
        self._check(segments)
        with self._as_generated():
            if anatomy.has_encoder:
                return [cross_pass(anatomy, prompt, segment, options) for segment in segments]
            # A recurrent layer's state would run on from one segment into the next, so each goes alone.
            alone = anatomy.recurrent or prompt.cache is None
            groups = in_passes(segments, 1 if alone else min(self.max_rows, anatomy.plain_length or self.max_rows))
            return [reading for group in groups for reading in self._one_pass(group, options)]

    @torch.no_grad()
    def feed(self, tokens: Tensor, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run` in one pass, with the ids of the rows taken from `tokens`, which the host need not have read."""
        with self._as_generated():
            return self._one_pass(segments, options, tokens)

    def _as_generated(self) -> contextlib.AbstractContextManager[Any]:
        """Autocast is as it was at the prefill, wherever the caller's block has ended."""
        kind, dtype = self.prompt.ids.device.type, self.prompt.autocast
        if dtype is None and not torch.is_autocast_enabled(kind):
            return contextlib.nullcontext()
        return torch.autocast(kind, dtype, enabled=dtype is not None)

    def _check(self, segments: Sequence[Segment]) -> None:
        anatomy, prompt = self.anatomy, self.prompt
        limit = None if prompt.cache is None else anatomy.plain_length
        for own in segments:
            if limit is not None and own.start + len(own.tokens) > limit:
                raise anatomy.refuse(f"a pass that goes past its first {limit} columns: shorten the prompt")
            first = own.recomputed[0] if own.recomputed else own.start
            if prompt.known_from and first < (known := prompt.known_from[own.sequence]):
                layout = prompt.layouts[own.sequence]
                if layout.recurrent or (first < layout.image_end == known):
                    raise image_in_the_cache(anatomy, can_use_keys=not layout.recurrent)
                raise anatomy.refuse(
                    "a prefilled cache that has dropped keys outside its sliding window: fill a DynamicCache() that "
                    "was made without a config, which keeps them all"
                )

    def _one_pass(
        self, segments: Sequence[Segment], options: PassOptions, tokens: Tensor | None = None
    ) -> list[Reading]:
        compiled = None if self.prompt.autocast or self.prompt.cache is None or self.prompt.per_token else self.compiled
        if compiled and (readings := compiled.run(self.anatomy, self.prompt, segments, options, tokens)):
            return readings
        packed = PackedSegments(segments, self.prompt.embeds.device, tokens=tokens)
        inputs = decoder_inputs(self.anatomy, self.prompt, packed)
        layers = options.state_layers if len(packed.state_rows) else ()
        inputs["output_hidden_states"] = any(layer != -1 for layer in layers)
        predictions = head.Predictions.none(packed.device)
        output: Any = None
        with few_row_products(self.anatomy.decoder) as products, contextlib.suppress(NothingLeftToCompute):
            kind = WholeSequenceTap if self.prompt.cache is None else PassTap
            tap = kind(self.anatomy, self.prompt, packed, options, inputs, products)
            if len(packed.predicting):
                predictions, output = head.predict(self.anatomy, packed, tap, options.likeliest)
            else:
                output = self.anatomy.decoder(**inputs, **{TAP: tap})
        chosen = [output.last_hidden_state if layer == -1 else output.hidden_states[layer] for layer in layers]
        states = (
            torch.stack([self.anatomy.states(x)[0, packed.state_rows] for x in chosen], 1)
            if chosen
            else self.prompt.embeds[:0]
        )
        return packed.unpack(Reading(*predictions, tap.gathered_mass(), states))
