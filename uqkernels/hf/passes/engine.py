"""Running a side pass through a transformers model.

The model's own decoder gets the packed rows as one sequence, with their original positions and with no cache. A
tap then answers each layer's attention call from the cache that generation filled. Prompts that are on the loop's cache
go to its `Runner` first, which has fused layers and CUDA graphs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uqkernels.engine.packing import Cores, PackedSegments
from uqkernels.engine.planning import in_passes
from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.engine.transfers import to_device
from uqkernels.hf.fuse.linear import few_row_products, multiply
from uqkernels.hf.fuse.requests import same_request
from uqkernels.hf.loop.runner import Runner, RunnerBatch
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.quantisation import rounding
from uqkernels.hf.observe.prefill import image_in_the_cache
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes import head
from uqkernels.hf.passes.crossing import cross_pass
from uqkernels.hf.passes.inputs import decoder_inputs
from uqkernels.hf.passes.rows_tap import NothingLeftToCompute
from uqkernels.hf.passes.tap import PassTap, WholeSequenceTap

_NOTHING_MORE = PassOptions()
# In nats a token. In 16 bits, two correct passes differ by their rounding.
_CONTROL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}


@dataclass(frozen=True)
class TransformersEngine:
    """An `Engine` for the batch that one prefill put in the cache.

    `max_rows` bounds the activations that a pass holds. More rows than that take several passes. Nothing here waits
    for the device.
    """

    anatomy: Anatomy
    prompt: RecordedPrompt
    max_rows: int = 8192

    @property
    def depth(self) -> int:
        return self.anatomy.depth

    def refuse(self, reason: str) -> Exception:
        return self.anatomy.refuse(reason)

    @property
    def tolerance(self) -> float:
        """How far a token's statistics may differ between two correct passes."""
        return _CONTROL_TOLERANCE.get(self.prompt.autocast or rounding(self.anatomy.model), 1e-3)

    def for_answers(self, tokens: int) -> "TransformersEngine":
        """This engine, once it is known that the rotary embedding stays the same over answers of that length."""
        self.anatomy.check_positions(self.prompt.positions, self.prompt.positions[..., -1:] + tokens)
        return self

    @property
    def _runner(self) -> Runner | None:
        return self.prompt.cache.runner if isinstance(self.prompt.cache, RunnerBatch) else None

    @property
    def picks_cores(self) -> bool:
        """Whether `run_hiding` saves the host a wait."""
        return self._runner is not None and not self.prompt.embeds.is_cpu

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
    def run_hiding(self, cores: Cores, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run`, with a core hidden from each of the first segments."""
        self._check(segments)
        readings: list[Reading] = []
        with self._as_generated():
            for group in in_passes(segments, self.max_rows):
                own = slice(len(readings), len(readings) + len(group))
                readings += self._one_pass(
                    group, options, cores=Cores(cores.mass[own], cores.is_image[own], cores.ratio)
                )
        return readings

    @torch.no_grad()
    def extend(self, segments: Sequence[Segment], options: PassOptions = _NOTHING_MORE) -> tuple[Tensor, Tensor | None]:
        """Run segments of different sequences on the loop's cache. Their keys replace any after their prefix.

        Returns the logits of all the predicting rows, and any states.
        """
        runner, sequences = self._runner, self.prompt.cache.sequences
        assert runner is not None
        self._check(segments)
        with self._as_generated():
            if all(map(self._is_a_step, segments)) and runner.takes_steps:
                tokens = to_device([own.tokens[0] for own in segments], self.prompt.embeds.device)
                fed = [sequences[own.sequence] for own in segments]
                return runner.step(fed, [own.start for own in segments], tokens, _NOTHING_MORE).logits, None
            slots = np.concatenate([sequences[own.sequence].continue_from(own.prefix, own.columns) for own in segments])
            if (passed := runner.side_pass(self.prompt, segments, options, slots=slots)) is not None:
                packed, (hidden, _, states), output_layer = passed
                assert hidden is not None
                logits = multiply(output_layer, hidden[packed.predicting].to(output_layer.weight.dtype))
                return logits, None if states is None else states[packed.state_rows]
            packed = PackedSegments(segments, self.prompt.embeds.device)
            with few_row_products(self.anatomy.decoder) as products:
                inputs, kept = self._inputs(packed, options), to_device(slots, packed.device, torch.int64)
                tap = PassTap(self.anatomy, self.prompt, packed, options, inputs, products, kept)
                logits, output = head.all_logits(self.anatomy, packed, tap)
            return logits, self._states(output, packed, options)

    def _is_a_step(self, segment: Segment) -> bool:
        one_token = len(segment) == len(segment.tokens) == len(segment.predicting) == 1
        return one_token and segment.hidden == self.prompt.layouts[segment.sequence].padding and not segment.state_rows

    @torch.no_grad()
    def feed(self, tokens: Tensor, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run` in one pass, with the ids of the rows taken from `tokens`, which the host need not have read."""
        with self._as_generated():
            return self._one_pass(segments, options, tokens)

    @contextlib.contextmanager
    def _as_generated(self) -> Iterator[None]:
        """Autocast is as it was at the prefill, wherever the caller's block has ended. The loop's cache is held."""
        kind, dtype = self.prompt.ids.device.type, self.prompt.autocast
        with contextlib.ExitStack() as stack:
            if dtype is not None or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if self._runner is not None:
                stack.enter_context(self._runner.memory.using())
                stack.enter_context(same_request())
            yield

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
        self,
        segments: Sequence[Segment],
        options: PassOptions,
        tokens: Tensor | None = None,
        cores: Cores | None = None,
    ) -> list[Reading]:
        runner = self._runner
        if runner is None or (passed := runner.side_pass(self.prompt, segments, options, cores)) is None:
            return self._through_the_decoder(segments, options, tokens, cores)
        packed, (hidden, mass, states), output_layer = passed
        predictions = head.Predictions.none(packed.device)
        if hidden is not None:
            predictions = head.from_hidden(hidden[packed.predicting], output_layer, packed, options.likeliest)
        lines, keys = len(packed.mass_rows), max(own.prefix for own in segments)
        heads = (0, self.anatomy.text_config.num_attention_heads) if options.mass_by_head else ()
        mass = predictions.entropy.new_zeros(lines, *heads, keys) if mass is None else mass[..., :keys].clone()
        states = self.prompt.embeds[:0] if states is None else states[packed.state_rows]
        return packed.unpack(Reading(*predictions, mass, states))[: len(segments)]

    def _through_the_decoder(
        self, segments: Sequence[Segment], options: PassOptions, tokens: Tensor | None, cores: Cores | None
    ) -> list[Reading]:
        packed = PackedSegments(segments, self.prompt.embeds.device, tokens=tokens)
        if cores is not None:
            packed.key_mask = cores.padded(len(segments), packed.keys).hidden_from(packed.key_mask)
        inputs, predictions = self._inputs(packed, options), head.Predictions.none(packed.device)
        output: Any = None
        with few_row_products(self.anatomy.decoder) as products, contextlib.suppress(NothingLeftToCompute):
            kind = WholeSequenceTap if self.prompt.cache is None else PassTap
            tap = kind(self.anatomy, self.prompt, packed, options, inputs, products)
            if len(packed.predicting):
                predictions, output = head.predict(self.anatomy, packed, tap, options.likeliest)
            else:
                output = tap.run()
        states = self._states(output, packed, options)
        return packed.unpack(
            Reading(*predictions, tap.gathered_mass(), self.prompt.embeds[:0] if states is None else states)
        )

    def _inputs(self, packed: PackedSegments, options: PassOptions) -> dict[str, Any]:
        states = bool(len(packed.state_rows)) and any(layer != -1 for layer in options.state_layers)
        return {**decoder_inputs(self.anatomy, self.prompt, packed), "output_hidden_states": states}

    def _states(self, output: Any, packed: PackedSegments, options: PassOptions) -> Tensor | None:
        layers = options.state_layers if len(packed.state_rows) else ()
        chosen = [output.last_hidden_state if layer == -1 else output.hidden_states[layer] for layer in layers]
        return torch.stack([self.anatomy.states(x)[0, packed.state_rows] for x in chosen], 1) if chosen else None
