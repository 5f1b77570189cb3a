"""A batch of prompts read once, and branches that continue it.

`generate()` knows how to start every captioner: its encoder, start tokens, positions and logits processors. So we
call it with `custom_generate`, and take over where its decoding loop would begin. We ask it for one beam, so that it
has not copied the prompt by then.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from uqkernels.engine.cache import CachedBatch
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.hf import patching
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.backend import NAME, TAP
from uqkernels.hf.branches.shared_cache import Probe, SharedCache, halves, holds_only_keys
from uqkernels.hf.fuse import requests
from uqkernels.hf.loop.adopting import adopt
from uqkernels.hf.loop.drafts import Drafts
from uqkernels.hf.loop.examining import loop_knows
from uqkernels.hf.loop.forks import Forks
from uqkernels.hf.loop.handover import for_copies
from uqkernels.hf.models.anatomy import CACHE, Anatomy, examine
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.observe import hooks
from uqkernels.hf.observe.prefill import read_prompt
from uqkernels.hf.observe.prompt import repeat
from uqkernels.hf.passes.engine import TransformersEngine

GIT_RESUMES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)

# Read by the first forward pass alone, and too large to repeat for each branch.
_PREFILL_ONLY = ("pixel_", "inputs_embeds", "mm_encoder_outputs")
_UNSUPPORTED = {
    "assistant_model", "guidance_scale", "max_time", "prefix_allowed_tokens_fn", "stop_strings",
    "stopping_criteria", "streamer", CACHE,
}  # fmt: skip


@contextlib.contextmanager
def _head_input(decoder: Any, last_logits_only: bool) -> Iterator[list[Tensor]]:
    """Collects the states that this thread passes to the output projection."""
    seen: list[Tensor] = []

    def forward(original: Callable[..., Tensor], states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(states)
        return original(states[:, -1:] if last_logits_only else states, *args, **kwargs)

    head = decoder.get_output_embeddings()
    if head is None:
        raise UnsupportedError(f"{type(decoder).__name__} does not say which layer is its output projection")
    with patching.override(head, "forward", forward):
        yield seen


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


def _cache_tensors(cache: Any) -> list[Tensor]:
    layers = [layer for half in halves(cache) if half is not None for layer in half.layers]
    return [x for layer in layers for x in vars(layer).values() if isinstance(x, Tensor)]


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
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if options.pop("do_sample", False):
            raise UnsupportedError("TLC's search does not sample")
        fixed = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": "dynamic"}
        if taken := sorted(options.keys() & {*fixed, "length_penalty", "max_length"}):
            raise InputError(f"{taken[0]} cannot be set here: use TLCConfig and max_new_tokens")
        if refused := sorted(options.keys() & _UNSUPPORTED):
            raise UnsupportedError(f"TLC's search does not support {refused[0]}")
        # transformers would warn that this means nothing with one beam.
        defaults = options.get("generation_config") or model.generation_config
        self.early_stopping = options.pop("early_stopping", defaults.early_stopping) or False
        self.max_new_tokens = max_new_tokens
        model.generate(
            **_generation_inputs(model, inputs), **options, **fixed, do_sample=False, early_stopping=False,
            length_penalty=1.0, max_new_tokens=max_new_tokens, custom_generate=self._take_over,
        )  # fmt: skip
        self._prefill(features, state_layer)

    def _take_over(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        self.decoder, self.ids, self._processors, self._kwargs = model, input_ids, logits_processor, model_kwargs
        ends = generation_config.eos_token_id
        self.ends: list[int] = [] if ends is None else torch.as_tensor(ends).reshape(-1).tolist()
        self.opener: int | None = generation_config.forced_bos_token_id
        return input_ids

    def _prefill(self, features: bool, state_layer: int | None) -> None:
        requests.start()
        kwargs, self._probe = self._kwargs, Probe()
        if state_layer is not None:
            kwargs = {**kwargs, "output_hidden_states": True}
        anatomy = _if_scorable(self.decoder)
        alterations = None if anatomy is None else Alterations(anatomy)
        with contextlib.ExitStack() as stack:
            if anatomy is not None and alterations is not None:
                stack.enter_context(hooks.decoder_inputs_shown(anatomy.decoder))
                stack.enter_context(alterations.watching())
            self._output, states = self._forward(
                self.ids, kwargs, self._probe, states=features, all_logits=False, is_first_iteration=True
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
        self._kwargs = {name: value for name, value in self._kwargs.items() if not name.startswith(_PREFILL_ONLY)}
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
            return Branches(self, count, steps)
        return Forks(self._on_the_loop(len(self) * count * steps).prompt, count, steps)

    def drafts(self) -> Drafts:
        return Drafts(self._on_the_loop(2 * len(self) * self.max_new_tokens))  # Doubts take a second draft of each.

    def require_engine(self) -> TransformersEngine:
        if self.engine is None:
            require_side_passes(self.decoder)
            raise UnsupportedError(f"{type(self.decoder).__name__} has attention that a side pass cannot run")
        return self.engine

    def _forward(
        self, ids: Tensor, kwargs: dict[str, Any], tap: Any, states: bool, all_logits: bool, **step: Any
    ) -> tuple[Any, Tensor | None]:
        config = self.decoder.config
        inputs = self.decoder.prepare_inputs_for_generation(ids, **step, **kwargs)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0 if states or all_logits else 1
        if tap is not None and NAME in (config._attn_implementation, config.get_text_config()._attn_implementation):
            # VisionEncoderDecoder sorts keywords between its halves by their prefix.
            inputs[f"decoder_{TAP}" if config.model_type == "vision-encoder-decoder" else TAP] = tap
        if not states:
            return self.decoder(**inputs, return_dict=True), None
        with _head_input(self.decoder, last_logits_only=not all_logits) as seen:
            return self.decoder(**inputs, return_dict=True), seen[0]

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


def _generation_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be the processor's output, not {type(inputs).__name__}")
    if model.config.model_type == "git" and not GIT_RESUMES:
        raise UnsupportedError("GIT needs transformers 5.27: in 5.17 its cached steps get the wrong positions")
    mask = inputs.get("attention_mask")
    padded = mask is not None and not mask.all()
    if model.config.model_type == "blip":
        if padded:  # its generate() cuts off the last column, taking it for every prompt's separator
            raise UnsupportedError("BLIP cannot continue prompts of different lengths in one batch")
        # It also overwrites the first column in place.
        return {name: x.clone() if name == "input_ids" else x for name, x in inputs.items()}
    return dict(pad_left(inputs) if padded and not model.config.is_encoder_decoder else inputs)


class _CopiedCache:
    """A cache for each branch, for attention that we cannot take over. The prefill still happens once."""

    def __init__(self, prompt_cache: Any, parents: Tensor, count: int) -> None:
        own, cross = halves(prompt_cache)
        self.cache = self._own = copy.deepcopy(own)
        self._own.reorder_cache(parents)
        if cross is not None:  # the same for all of a prompt's branches, so never reordered
            self.cache = copy.copy(prompt_cache)
            self.cache.self_attention_cache = self._own
            self.cache.cross_attention_cache = copy.copy(cross)
            self.cache.cross_attention_cache.layers = layers = [copy.copy(layer) for layer in cross.layers]
            for layer in layers:
                if layer.keys is not None:
                    layer.keys, layer.values = repeat(layer.keys, count), repeat(layer.values, count)

    def reorder(self, parents: Tensor) -> None:
        self._own.reorder_cache(parents)

    def nbytes(self) -> int:
        return sum(x.nbytes for x in _cache_tensors(self._own))


class Branches:
    """`count` continuations of each prompt, through the model's own forward pass and a cache of transformers'."""

    def __init__(self, prompts: SharedPrompts, count: int, steps: int) -> None:
        self._prompts, batch = prompts, len(prompts)
        self.ids = repeat(prompts.ids, count)
        self.shared = prompts._probe.can_share(prompts._cache, prompts.ids.shape[1], steps)
        self._keys: SharedCache | _CopiedCache
        if self.shared:
            self._keys = SharedCache(prompts._cache, prompts._probe, batch * count, steps)
        else:
            parents = torch.arange(batch, device=self.ids.device).repeat_interleave(count)
            self._keys = _CopiedCache(prompts._cache, parents, count)

        def per_branch(name: str, value: Any) -> Any:
            if name == "encoder_outputs":
                return type(value)(**{key: per_branch(key, x) for key, x in value.items()})
            if not isinstance(value, Tensor) or value.dim() == 0:
                return value
            dim = 1 if name == "position_ids" and value.dim() == 3 else 0  # Qwen's are [axes, B, P]
            return repeat(value, count, dim) if value.shape[dim] == batch else value

        self._kwargs = {name: per_branch(name, value) for name, value in prompts._kwargs.items()}

    def feed(self, tokens: Tensor, *, logits: bool = True, states: bool = False) -> tuple[Any, Any]:
        """Append tokens [B * count, Q]. Returns logits [B * count, Q, V] and states [.., Q, D], as asked."""
        prompts = self._prompts
        if tokens.shape[1] > 1 and not holds_only_keys(prompts._cache):
            # Recurrent layers resume from their state for a single token only.
            steps = [self.feed(token, logits=logits, states=states) for token in tokens.split(1, dim=1)]
            first, second = (None if part[0] is None else torch.cat(part, 1) for part in zip(*steps, strict=True))
            return first, second
        # One token at a time, since transformers extends token types by copying as many as it adds.
        for _ in range(tokens.shape[1]):
            self._kwargs = prompts.decoder._update_model_kwargs_for_generation(
                prompts._output, self._kwargs, is_encoder_decoder=prompts.decoder.config.is_encoder_decoder
            )
        self._kwargs[CACHE] = self._keys.cache
        self.ids = torch.cat([self.ids, tokens], dim=1)
        tap = None
        if isinstance(self._keys, SharedCache):
            tap = self._keys
            tap.reserve(tokens.shape[1])
        with requests.same_request():
            output, hidden = prompts._forward(
                self.ids, self._kwargs, tap, states, all_logits=logits, next_sequence_length=tokens.shape[1]
            )
        return output.logits if logits else None, hidden

    def reorder(self, parents: Tensor) -> None:
        """Row r becomes a copy of row `parents[r]`, which must belong to the same prompt."""
        self.ids = self.ids[parents]
        self._keys.reorder(parents)

    def cache_bytes(self) -> int:
        """The prompts' keys and values, and the branches'."""
        return sum(x.nbytes for x in _cache_tensors(self._prompts._cache)) + self._keys.nbytes()
