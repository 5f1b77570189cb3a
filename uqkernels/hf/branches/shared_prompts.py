"""A batch of prompts that are read once, for all the captions or beams that continue them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engine.cache import CachedBatch
from uqkernels.errors import UnsupportedError, UQKernelsError
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.branches import prefill
from uqkernels.hf.branches.own_cache import Branches
from uqkernels.hf.branches.shared_cache import Probe
from uqkernels.hf.fuse import requests
from uqkernels.hf.loop.adopting import adopt
from uqkernels.hf.loop.drafts import Drafts
from uqkernels.hf.loop.examining import loop_knows
from uqkernels.hf.loop.forks import Forks
from uqkernels.hf.loop.handover import for_copies
from uqkernels.hf.models.anatomy import CACHE, Anatomy, examine
from uqkernels.hf.observe import hooks
from uqkernels.hf.observe.prefill import read_prompt
from uqkernels.hf.passes.engine import TransformersEngine

# Read by the first forward pass alone, and too large to repeat for each branch.
_PREFILL_ONLY = ("pixel_", "inputs_embeds", "mm_encoder_outputs")


def require_side_passes(model: Any) -> Anatomy:
    """Raises where a side pass cannot run, or would have to compute the prompt again for each caption."""
    anatomy = examine(model)
    if anatomy.has_encoder:
        raise anatomy.refuse("cross-attention to its input, which leaves no image tokens for captions to share")
    if anatomy.recurrent:
        raise anatomy.refuse("linear-attention layers, which keep no keys for captions to share")
    if torch.is_autocast_enabled(model.device.type):
        raise anatomy.refuse("autocast: load the model in the dtype that it should run in")
    return anatomy


def _if_scorable(model: Any) -> Anatomy | None:
    try:
        return require_side_passes(model)
    except UQKernelsError:
        return None


class SharedPrompts:
    """B prompts after their prefill.

    Attributes:
        ids: [B, P], what the decoder has read.
        logits: [B, V], for each caption's first token.
        features, feature_mask: [B, S, D] and bool [B, S], with `features=True`: the encoder's output or,
            with no encoder, the decoder's last states over the image and the instruction.
        states: [B, P, D], with `state_layer`: the decoder's states after that many layers.
        engine: runs side passes after these prompts; None for a captioner that it cannot run.
        altered: whether the user's hooks or wrappers changed what the prefill computed.
        ends: the end-of-sequence ids.
        opener: the token that every caption is forced to start with, if any.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        max_new_tokens: int = 1,
        features: bool = False,
        state_layer: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are `generate()`'s, such as `repetition_penalty`."""
        # transformers would warn that this means nothing with one beam.
        defaults = options.get("generation_config") or model.generation_config
        self.early_stopping = options.pop("early_stopping", defaults.early_stopping) or False
        self.max_new_tokens = max_new_tokens
        self._start = started = prefill.start(model, inputs, max_new_tokens, options)
        self.decoder, self.ids, self._processors = started.decoder, started.ids, started.processors
        ends = started.generation_config.eos_token_id
        self.ends: list[int] = [] if ends is None else torch.as_tensor(ends).reshape(-1).tolist()
        self.opener: int | None = started.generation_config.forced_bos_token_id
        self._prefill(features, state_layer)

    def _prefill(self, features: bool, state_layer: int | None) -> None:
        requests.start()
        kwargs, self._probe = self._start.kwargs, Probe()
        if state_layer is not None:
            kwargs = {**kwargs, "output_hidden_states": True}
        anatomy = _if_scorable(self.decoder)
        alterations = None if anatomy is None else Alterations(anatomy)
        with contextlib.ExitStack() as stack:
            if anatomy is not None and alterations is not None:
                stack.enter_context(hooks.decoder_inputs_shown(anatomy.decoder))
                stack.enter_context(alterations.watching())
            self._output, states = prefill.forward(
                self.decoder, self.ids, kwargs, self._probe, states=features, all_logits=False, is_first_iteration=True
            )
        self.altered = alterations is not None and alterations.found
        self.logits = self._output.logits[:, -1]
        self.states: Tensor | None = None
        if state_layer is not None:
            self.states, self._output.hidden_states = self._output.hidden_states[state_layer], None
            self.states = self.states if anatomy is None else anatomy.states(self.states)
        if CACHE not in self._output:
            raise UnsupportedError(f"{type(self.decoder).__name__} returns no cache to continue from")
        self._cache = self._output[CACHE]
        self.engine = None if anatomy is None else self._engine(anatomy, kwargs.get("attention_mask"))
        self._probe.forget_prefill()
        self._is_stock = alterations is not None and not alterations.possible
        self._start.kwargs = {
            name: value for name, value in self._start.kwargs.items() if not name.startswith(_PREFILL_ONLY)
        }
        if states is not None:
            mask = kwargs.get("attention_mask")
            if "encoder_outputs" in kwargs:
                states = kwargs["encoder_outputs"][0]
            elif "encoder_hidden_states" in kwargs:
                states, mask = kwargs["encoder_hidden_states"], kwargs.get("encoder_attention_mask")
            self.features: Tensor = states
            mask = states.new_ones(states.shape[:2]) if mask is None else mask
            # GIT puts its image states in front of the prompt, outside the mask.
            self.feature_mask = F.pad(mask.bool(), (states.shape[1] - mask.shape[1], 0), value=True)

    def _engine(self, anatomy: Anatomy, mask: Tensor | None) -> TransformersEngine | None:
        present = torch.ones_like(self.ids, dtype=torch.bool) if mask is None else mask.bool()
        try:
            return TransformersEngine(anatomy, read_prompt(anatomy, self._probe, self.ids, present, self._cache))
        except UnsupportedError:
            return None

    def _on_the_loop(self, room: int) -> TransformersEngine:
        """Moves the prompts' keys to the loop's cache, with `room` for more. `Branches` needs its own for hooks."""
        engine = self.require_engine()
        if not isinstance(engine.prompt.cache, CachedBatch):
            prompt = adopt(engine.anatomy, engine.prompt, room, keep=not self._is_stock)
            engine = self.engine = replace(engine, prompt=prompt)
        return engine

    def branches(self, count: int, steps: int) -> "Forks | Branches":
        """`count` continuations of each prompt, of up to `steps` tokens, on the loop if it knows the model."""
        if self.engine is None or not self._is_stock or not loop_knows(self.engine.anatomy):
            return self.own_branches(count, steps)
        return Forks(self._on_the_loop(len(self) * count * steps).prompt, count, steps)

    def own_branches(self, count: int, steps: int) -> Branches:
        """`branches` that go through the model's own forward pass, whatever the model."""
        return Branches(self._start, self._output, self._probe, count, steps)

    def drafts(self) -> Drafts:
        return Drafts(self._on_the_loop(2 * len(self) * self.max_new_tokens))  # Doubts take a second draft of each.

    def require_engine(self) -> TransformersEngine:
        if self.engine is None:
            require_side_passes(self.decoder)
            raise UnsupportedError(f"{type(self.decoder).__name__} has attention that a side pass cannot run")
        return self.engine

    def processors(self, count: int, rows: slice = slice(None)) -> Any:
        """The logits processors, for `count` branches of each of the prompts `rows`."""
        return type(self._processors)(for_copies(self._processors, count, rows))

    def processed(self, row: int, tokens: Sequence[int], logits: Tensor) -> Tensor:
        """The `logits` [V] that follow one prompt and `tokens`, after the logits processors."""
        if not self._processors:
            return logits
        ids = torch.cat([self.ids[row], self.ids.new_tensor(tokens)])
        return self.processors(1, slice(row, row + 1))(ids[None], logits[None])[0]

    def __len__(self) -> int:
        return len(self.ids)
