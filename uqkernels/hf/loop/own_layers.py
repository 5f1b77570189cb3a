"""A pass through the model's own decoder, against the loop's cache. It reads only tensors, so it can be captured."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from uqkernels.engine.cache import KeyCache
from uqkernels.engine.rows import Rows
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import DEEPSTACK, RecordedPrompt
from uqkernels.hf.passes.tap import NothingLeftToCompute


class Calling(NamedTuple):
    """How a model calls its decoder, as a prefill showed it."""

    windows: tuple[int, ...]  # by layer; 0 for none
    settings: Mapping[str, Any]  # the decoder's arguments that are not tensors
    per_token: tuple[str, ...]  # those that it takes for each token, beside the embedding
    position_axes: tuple[int, ...]  # empty where a token has one position

    @classmethod
    def of(cls, anatomy: Anatomy, prompt: RecordedPrompt) -> "Calling":
        windows = tuple(prompt.masks[layer].window or 0 for layer in anatomy.attention_layers)
        return cls(windows, prompt.settings, tuple(prompt.per_token), tuple(prompt.positions.shape[:-2]))


class RowsTap:
    """Stores each layer's new keys, and answers its attention from the cache.

    `masses` has a layer's place in the mass, or None. If it is shorter than the decoder, the pass ends early.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        calling: Calling,
        cache: KeyCache,
        rows: Rows,
        masses: Sequence[Tensor | None],
        tokens: Mapping[str, Tensor],
        positions: Tensor,
        deepstack: Sequence[Tensor] = (),
        states: bool = False,
    ) -> None:
        """`tokens` has `inputs_embeds` [1, T, hidden] and the like. Each of `deepstack` is [T, hidden]."""
        self._anatomy, self._windows, self._cache, self._rows, self._masses = (
            anatomy,
            calling.windows,
            cache,
            rows,
            masses,
        )
        self._slots, embeds = rows.slots.clamp(min=0).long(), tokens["inputs_embeds"]
        # Attention takes its mask from the tap. This one stops the decoder from building another.
        mask = Mask((1, 1, embeds.shape[1], embeds.shape[1]), embeds.dtype, embeds.device)
        self.inputs = {**calling.settings, **tokens, "position_ids": positions, "attention_mask": mask}
        self.inputs.update(use_cache=False, output_hidden_states=states)
        if len(deepstack):  # as in `decoder_inputs`
            self.inputs.update(zip(DEEPSTACK, (self._slots.new_zeros(1), [x[None] for x in deepstack]), strict=True))

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """When the pass goes through the outer model, what that hands to its decoder is replaced."""
        return (), {**self.inputs, TAP: self}

    def attend(self, call: Call) -> Tensor:
        layer = call.layer
        assert layer is not None  # checked at the prefill
        owner = self._anatomy.shared_keys.get(layer, layer)
        if owner == layer:
            self._cache.store(layer, self._slots, call.k[0], call.v[0])
        q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
        out = self._rows.attend(
            q, k, v, self._cache.pages(owner), self._masses[layer],
            scale=call.scale, window=self._windows[layer] or None, softcap=call.softcap, sinks=call.sinks,
        )  # fmt: skip
        if layer + 1 == len(self._masses) < len(self._windows):
            raise NothingLeftToCompute
        return out.transpose(0, 1)[None]

    def run(self) -> Any:
        """The decoder's output."""
        return self._anatomy.decoder(**self.inputs, **{TAP: self})
