"""Watching one `generate` call. Between the prefill and the end, nothing here waits for the device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

from uqkernels.engine.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf import patching
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.fuse import requests
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.observe import caches, compiled, hooks
from uqkernels.hf.observe.encoded import encoded_prompt
from uqkernels.hf.observe.prefill import PrefillReader, image_in_the_cache, prefill_in_parts
from uqkernels.hf.observe.prompt import PrefillTap, RecordedPrompt
from uqkernels.hf.observe.steps import StepLog

_PIXELS = ("pixel_values", "pixel_values_videos")
_VISUAL_INPUTS = (*_PIXELS, "image_hidden_states", "mm_encoder_outputs")
_MASS_STEP = 1024  # the mass buffer's length is a multiple of this, so that its shape seldom changes


class _DecodeTap:
    """Has the watched layers add a decode step's attention to one buffer."""

    def __init__(self, spec: CaptureSpec, mass: Tensor) -> None:
        self.spec, self.mass = spec, mass
        self.elsewhere: dict[torch.device, Tensor] = {}  # buffers for the layers that are on other devices
        self._slots: dict[Any, Tensor] = {}  # Without `detail`, the layers that have one mask share one view.

    def attend(self, call: Call) -> Tensor:
        if call.layer not in self.spec.layers:
            return call.run()
        if isinstance(call.mask, Tensor):
            raise UnsupportedError("cannot score a decode step that has a custom attention mask")
        mass = self.mass
        if (device := call.q.device) != mass.device:
            if device not in self.elsewhere:
                self.elsewhere[device] = torch.zeros_like(mass, device=device)
            mass = self.elsewhere[device]
        if self.spec.detail or torch.compiler.is_compiling():
            return call.run(self.spec.slots(mass, call.layer, call.mask.offset, call.k.shape[2]))
        if call.mask not in self._slots:
            self._slots[call.mask] = self.spec.slots(mass, call.layer, call.mask.offset, call.k.shape[2])
        return call.run(self._slots[call.mask])


class _Criteria(StoppingCriteriaList):
    """The caller's stopping criteria, which also report each step's tokens and why a row stops."""

    def __init__(self, criteria: Sequence[Any], report: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        super().__init__(criteria)
        self._report = report
        limits = (MaxLengthCriteria, MaxTimeCriteria)
        self._limits = [c for c in criteria if isinstance(c, limits)]
        self._endings = StoppingCriteriaList(c for c in criteria if not isinstance(c, limits))

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = ended = self._endings(input_ids, scores, **kwargs)
        for limit in self._limits:
            done = done | limit(input_ids, scores, **kwargs)
        self._report(input_ids, done, ended)
        return done


class Recorder:
    """Records one `generate` call, step by step. `tracing.py` turns the record into a `Trace`.

    With `exact`, it refuses before generating what the exact replay would refuse afterwards.
    """

    prompt: RecordedPrompt
    opening: Tensor  # [B, n], the ids that each returned sequence starts with
    first_logits: Tensor  # [B, V], kept only where the answers must be read again
    steps: StepLog

    def __init__(
        self, model: Any, anatomy: Anatomy, spec: CaptureSpec, prefill_only: bool = False, exact: bool = False
    ) -> None:
        self.anatomy, self.spec, self.prefill_only, self._exact = anatomy, spec, prefill_only, exact
        self.guard: caches.CacheGuard | None = None  # None where no side pass reads the cache
        self.after_step: Callable[[], None] | None = None  # called once a step's tokens are recorded
        self.started = self._drafting = False
        self.forwards = 0
        self.beams = 1
        self.prompt_states: Tensor | None = None
        self.assisted_from: int | None = None  # under assisted decoding, the prompt's length
        # With `has_candidates`: (prompt index, answer) of every candidate that stopped, and whether it ended.
        self.finished: dict[tuple[int, tuple[int, ...]], bool] = {}
        self._buffers = compiled.buffers(model, anatomy)
        self._alterations = Alterations(anatomy)
        self._mass: Tensor | None = None
        self._reader: PrefillReader | None = None
        self._tap: Any = None  # that of the latest forward pass
        self._source: Tensor | None = None  # what an encoder read
        self._chunk_states: list[Tensor] = []
        self._logits: Tensor | None = None
        # Whether a decode step would run nothing but the library's own code, uncompiled.
        self.is_stock = not self._alterations.possible and not compiled.runs_compiled(model, anatomy)

    @property
    def altered(self) -> bool:
        """Whether the user's hooks or wrappers changed what the model computed."""
        return self._alterations.found

    @property
    def has_candidates(self) -> bool:
        """Whether `generate` feeds tokens that it later drops, so that the answers have to be read again."""
        return self.beams > 1 or self.assisted_from is not None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        try:
            with hooks.observing(self.anatomy, self), self._alterations.watching():
                yield
            if self.guard is not None:
                self.guard.close()
        finally:
            self._release_mass()
            self._reader = self._tap = self._source = self._logits = None

    def on_model_inputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if not self._drafting:
            self._source = found[0]
        return found

    def on_start(self, original: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self._drafting:
            return original(generation_config, *args, **kwargs)
        if self.started:
            raise InputError("an observe block watches one generate() call: open a new block for each")
        requests.start()  # A model of which only a part was fused does not say so itself.
        self.started = True
        self.beams = generation_config.num_beams or 1
        self.adapters = self.anatomy.adapters()
        return _Criteria(original(generation_config, *args, **kwargs), self._on_tokens)

    def on_assisted_decoding(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.assisted_from = kwargs["input_ids"].shape[1]
        drafter = original(*args, **kwargs)
        drafter.get_candidates = functools.partial(self._draft, drafter.get_candidates)
        return drafter

    def _draft(self, get_candidates: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under early exit the model drafts with `generate` calls of its own, which must not be recorded."""
        self.started, self._drafting = False, True
        try:
            return get_candidates(*args, **kwargs)
        finally:
            self.started, self._drafting = True, False

    def on_compile(self, original: Callable[..., Any], compile_config: Any = None) -> Any:
        if self._buffers is None:
            raise compiled.not_prepared()
        return original(compile_config)

    def on_prefill(
        self, original: Callable[..., Any], input_ids: Tensor, config: Any, kwargs: dict[str, Any], **more: Any
    ) -> Any:
        """Sees the whole prompt, of which a chunked prefill shows `on_inputs` one piece at a time."""
        if not self.started or self.forwards:
            return original(input_ids, config, kwargs, **more)
        chunked = config.prefill_chunk_size is not None
        if chunked and any(kwargs.get(name) is not None for name in _PIXELS):
            raise self.anatomy.refuse(
                "a chunked prefill in which transformers would drop the image: leave prefill_chunk_size unset, "
                "or use transformers 5.27"
            )
        if chunked and self.anatomy.has_two_way_prompt and config.prefill_chunk_size < input_ids.shape[1]:
            raise prefill_in_parts(self.anatomy)
        self._start_prefill(input_ids, kwargs, getattr(config, "_mask_length", None))
        with contextlib.ExitStack() as stack:
            if chunked and self.spec.prompt_layer is not None:
                stack.enter_context(patching.override(self.anatomy.model, "_call_impl", self._keep_chunk_states))
            return original(input_ids, config, kwargs, **more)

    def _keep_chunk_states(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        self._chunk_states.append(self.anatomy.states(outputs.hidden_states[self.spec.prompt_layer]))
        return outputs

    def on_inputs(self, original: Callable[..., Any], input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.started:  # the caller's own decoding loop
            return original(input_ids, *args, **kwargs)
        if self.forwards == 0 and not hasattr(self, "opening"):  # assisted decoding has no prefill of its own
            self._start_prefill(input_ids, kwargs)
        if self._reader is not None and self._tap is not None:  # the chunk before this one
            self._reader.add(self._tap, kwargs.get(CACHE))
        self._tap = PrefillTap() if self._reader is not None else self._decode_tap(input_ids)
        if self._tap is None:
            return original(input_ids, *args, **kwargs)
        if kwargs.get("attention_mask") is None and getattr(kwargs.get(CACHE), "is_compileable", False):
            # Given no mask, transformers 5.17 builds it inside the compiled step, where a window cannot be read.
            columns = input_ids.shape[1] if self._reader is None else self._reader.columns_with(input_ids)
            kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), columns)
        inputs = {**original(input_ids, *args, **kwargs), TAP: self._tap}
        if self.spec.prompt_layer is not None if self.forwards == 0 else self.spec.detail:
            inputs["output_hidden_states"] = True
        return inputs

    def _decode_tap(self, input_ids: Tensor) -> _DecodeTap | None:
        """None where the answers will be read again, which gives their attention too."""
        if self.has_candidates:
            return None
        if input_ids.shape[1] != self.opening.shape[1] + self.forwards or (
            self.forwards and len(self.steps) != self.forwards
        ):
            raise self.anatomy.refuse("a decoding loop that does not add one token a step: call uq.score afterwards")
        self.prompt = self.prompt.reaching(self.anatomy, self.forwards + 1)
        return None if self.prompt.cache is None else _DecodeTap(self.spec, self._mass_for(input_ids.shape[1]))

    def _start_prefill(self, input_ids: Tensor, kwargs: dict[str, Any], mask_length: int | None = None) -> None:
        anatomy, cache, mask = self.anatomy, kwargs.get(CACHE), kwargs.get("attention_mask")
        if input_ids.shape[1] == 0:
            raise anatomy.refuse("inputs_embeds alone: pass input_ids, which are needed to find the image tokens")
        ids = input_ids.to(anatomy.device)
        self.opening = ids[:, : self.assisted_from]
        if anatomy.has_encoder:
            assert self._source is not None
            self.prompt = encoded_prompt(anatomy, self._source, self.opening, kwargs)
            return
        present = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device, torch.bool)
        known = int(cache.get_seq_length(anatomy.attention_layers[0])) if isinstance(cache, Cache) else 0
        if known and (known >= ids.shape[1] or (mask_length or present.shape[1]) != ids.shape[1]):
            raise InputError(
                f"the cache holds {known} tokens: pass the input_ids of the whole conversation, those and the new "
                "ones, since they are needed to find the image tokens"
            )
        if known and anatomy.has_two_way_prompt:
            raise prefill_in_parts(anatomy)
        if present.shape != ids.shape:
            raise anatomy.refuse("an attention mask that does not match input_ids token for token")
        if not present[:, -1].all():
            raise InputError(
                "the batch is padded on the right, after which generate() gives wrong tokens: "
                'use padding_side="left", or uq.generate, which takes either'
            )
        reader = self._reader = PrefillReader(anatomy, ids, present, known, copy=self._buffers is not None)
        has_pixels = any(kwargs.get(name) is not None and len(kwargs[name]) for name in _VISUAL_INPUTS)
        if has_pixels and not reader.is_image.any():
            raise anatomy.refuse("an image that has no tokens of its own in input_ids")
        if known and self._exact and reader.is_image[:, :known].any():
            raise image_in_the_cache(anatomy, can_use_keys=not anatomy.recurrent)
        if known and has_pixels and not reader.is_image[:, known:].any():
            raise InputError("the cache already holds every image: leave pixel_values out of the inputs")

    def _mass_for(self, columns: int) -> Tensor:
        """A zeroed buffer that covers a step's keys: `columns`, or all the slots of a static cache."""
        if self._mass is None or self._mass.shape[-1] < columns:
            self._release_mass()
            layers = (self.prompt.cache.layers[self.anatomy.shared_keys.get(i, i)] for i in self.spec.layers)
            keys = max([columns, *(getattr(layer, "max_cache_len", 0) for layer in layers)])
            shape = self.spec.mass_shape(self.anatomy.heads, len(self.prompt.ids), keys + -keys % _MASS_STEP)
            device = self.prompt.ids.device
            self._mass = (self._buffers or compiled.Buffers()).take(shape, device)
        return self._mass

    def _release_mass(self) -> None:
        if self._mass is not None and self._buffers is not None:
            self._buffers.give_back(self._mass)
        self._mass = None

    def on_outputs(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.started and self.forwards == 0:
            self._end_prefill(outputs)
        elif self._mass is not None and isinstance(self._tap, _DecodeTap):
            states = None
            if self.spec.detail:
                states = torch.stack([self.anatomy.states(x)[:, -1] for x in outputs.hidden_states], 1).float()
            for other in self._tap.elsewhere.values():
                self._mass += other.to(self._mass.device)
            self.steps.add_row(AnswerTotals(self._mass[..., : self.prompt.length].clone(), states))
            self._mass.zero_()
        self._tap = None
        if self.started:
            # A copy, since a CUDA graph writes every step's logits to one place.
            self._logits = outputs.logits if self.has_candidates else outputs.logits[:, -1].clone()
            self.forwards += 1
        return original(outputs, *args, **kwargs)

    def _end_prefill(self, outputs: Any) -> None:
        anatomy, reader, self._reader = self.anatomy, self._reader, None
        if reader is not None:
            reader.add(self._tap, outputs.get(CACHE))
            self.prompt = reader.prompt(outputs.get(CACHE), self.assisted_from)
            self._keep_prompt_states(outputs, reader)
        if self.prompt.cache is not None:
            self.guard = caches.CacheGuard(anatomy, self.prompt.cache, self.prompt.length)
        shape = self.spec.mass_shape(anatomy.heads, *self.prompt.ids.shape)
        self.steps = StepLog(torch.zeros(shape, dtype=torch.float32, device=anatomy.device))
        if self.beams > 1 or self.prefill_only:
            self.first_logits = outputs.logits[:, -1].to(anatomy.device, copy=True)

    def _keep_prompt_states(self, outputs: Any, reader: PrefillReader) -> None:
        """Only the image tokens' states are read. They stay None if some of those were never seen."""
        if self.spec.prompt_layer is None or (reader.known and reader.is_image[:, : reader.known].any()):
            return
        states = torch.cat(
            self._chunk_states or [self.anatomy.states(outputs.hidden_states[self.spec.prompt_layer])], 1
        )
        self._chunk_states = []
        if reader.known + states.shape[1] == reader.ids.shape[1]:
            self.prompt_states = (F.pad(states, (0, 0, reader.known, 0)) if reader.known else states)[
                :, : self.prompt.length
            ]

    def _on_tokens(self, input_ids: Tensor, done: Tensor, ended: Tensor) -> None:
        if self.has_candidates:  # these loops wait for the device at every step anyway
            candidates = len(input_ids) * self.beams // len(self.opening) if self.beams > 1 else 1
            for row in done.nonzero()[:, 0].tolist():
                answer = tuple(input_ids[row, self.assisted_from or self.opening.shape[1] :].tolist())
                self.finished[row // candidates, answer] = bool(ended[row])
            return
        if self._logits is None:
            raise self.anatomy.refuse("a decoding loop of your own: generate first, and then call uq.score")
        self.steps.add_token(self._logits, input_ids[:, -1].clone(), done, ended)
        self._logits = None
        if self.after_step is not None:
            self.after_step()
