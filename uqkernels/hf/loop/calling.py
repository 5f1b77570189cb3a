"""How a model calls its decoder, so that the loop can call it in the same way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes.inputs import packed_inputs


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

    def inputs(
        self, tokens: Mapping[str, Tensor], positions: Tensor, deepstack: Sequence[Tensor] = (), states: bool = False
    ) -> dict[str, Any]:
        """`tokens` has `inputs_embeds` [1, T, hidden] and the like. Each of `deepstack` is [T, hidden]."""
        inputs = {**self.settings, **packed_inputs(tokens, positions, deepstack)}
        return {**inputs, "output_hidden_states": states}
