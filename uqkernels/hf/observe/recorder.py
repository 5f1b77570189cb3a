"""Watching one `generate` call. Between the prefill and the end, nothing here waits for the device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.engine.graphs import CompiledPasses
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.observe import caches, compiled, hooks
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.hf.observe.prompt import PrefillTap, RecordedPrompt, read_prompt
from uqkernels.hf.observe.steps import StepLog

_VISUAL_INPUTS = ("pixel_values", "pixel_values_videos", "image_hidden_states", "mm_encoder_outputs")
_MASS_STEP = 1024  # the mass buffer's length is a multiple of this, so that its shape seldom changes


class _DecodeTap:
    """Has the watched layers add a decode step's attention to one buffer."""

    def __init__(self, spec: CaptureSpec, mass: Tensor) -> None:
        self.spec, self.mass = spec, mass
        self._slots: dict[Any, Tensor] = {}  # Without `detail`, the layers that have one mask share one view.

    def attend(self, call: Call) -> Tensor:
        if call.layer not in self.spec.layers:
            return call.run()
        if isinstance(call.mask, Tensor):
            raise UnsupportedError("cannot score a decode step that has a custom attention mask")
        if self.spec.detail or torch.compiler.is_compiling():
            return call.run(self.spec.slots(self.mass, call.layer, call.mask.offset, call.k.shape[2]))
        if call.mask not in self._slots:
            self._slots[call.mask] = self.spec.slots(self.mass, call.layer, call.mask.offset, call.k.shape[2])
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
    """Records one `generate` call, step by step. `tracing.py` turns the record into a `Trace`."""

    prompt: RecordedPrompt
    guard: caches.CacheGuard
    first_logits: Tensor  # [B, V], kept only where the answers must be read again
    steps: StepLog

    def __init__(self, model: Any, anatomy: Anatomy, spec: CaptureSpec, prefill_only: bool = False) -> None:
        self.anatomy, self.spec, self.prefill_only = anatomy, spec, prefill_only
        self.after_step: Callable[[], None] | None = None  # called once a step's tokens are recorded
        self.started = False
        self.forwards = 0
        self.beams = 1
        self.prompt_states: Tensor | None = None
        # Beam search only: (prompt index, answer) of every candidate that stopped, and whether it ended.
        self.finished: dict[tuple[int, tuple[int, ...]], bool] = {}
        self._buffers = compiled.buffers(model, anatomy)
        self._alterations = Alterations(anatomy)
        self._mass: Tensor | None = None
        self._prefill: tuple[PrefillTap, Tensor, Tensor] | None = None
        self._logits: Tensor | None = None
        self.compiled_passes: CompiledPasses | None = None
        if compiled.runs_compiled(model, anatomy):
            self._compile_passes("inductor")

    @property
    def altered(self) -> bool:
        """Whether the user's hooks or wrappers changed what the model computed."""
        return self._alterations.found

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        try:
            with hooks.observing(self.anatomy, self), self._alterations.watching():
                yield
            if hasattr(self, "guard"):
                self.guard.close()
        finally:
            self._release_mass()
            self._prefill = self._logits = None

    def on_start(self, original: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self.started:
            raise InputError("an observe block watches one generate() call: open a new block for each")
        self.started = True
        if generation_config.prefill_chunk_size is not None:
            raise self.anatomy.refuse("chunked prefill (prefill_chunk_size)")
        if torch.is_autocast_enabled(self.anatomy.model.device.type):
            raise self.anatomy.refuse("autocast: load the model in the dtype that it should run in")
        self.beams = generation_config.num_beams or 1
        self.adapters = self.anatomy.adapters()
        return _Criteria(original(generation_config, *args, **kwargs), self._on_tokens)

    def on_assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        raise self.anatomy.refuse("assisted decoding (assistant_model, prompt lookup or early exit)")

    def on_compile(self, original: Callable[..., Any], compile_config: Any = None) -> Any:
        if self._buffers is None:
            raise compiled.not_prepared()
        self._compile_passes(getattr(compile_config, "backend", "inductor"))
        return original(compile_config)

    def _compile_passes(self, backend: Any) -> None:
        if not self._alterations.possible:  # A graph's replay would skip the user's hooks and wrappers.
            self.compiled_passes = compiled.passes(self.anatomy, backend)

    def on_inputs(self, original: Callable[..., Any], input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.started:  # the caller's own decoding loop
            return original(input_ids, *args, **kwargs)
        if self.forwards == 0:
            tap: Any = self._start_prefill(input_ids, kwargs)
        elif self.beams > 1:
            return original(input_ids, *args, **kwargs)
        else:
            if input_ids.shape[1] != self.prompt.length + self.forwards or len(self.steps) != self.forwards:
                raise self.anatomy.refuse("a decoding loop that does not add one token a step")
            tap = _DecodeTap(self.spec, self._mass_for(input_ids.shape[1]))
        if kwargs.get("attention_mask") is None and kwargs[CACHE].is_compileable:
            # Given no mask, transformers 5.17 builds it inside the compiled step, where a window cannot be read.
            kwargs["attention_mask"] = torch.ones_like(input_ids)
        inputs = {**original(input_ids, *args, **kwargs), TAP: tap}
        if self.spec.detail or (self.forwards == 0 and self.spec.prompt_layer is not None):
            inputs["output_hidden_states"] = True
        return inputs

    def _start_prefill(self, input_ids: Tensor, kwargs: dict[str, Any]) -> PrefillTap:
        caches.check_usable(self.anatomy, kwargs.get(CACHE))
        if input_ids.shape[1] == 0:
            raise self.anatomy.refuse("inputs_embeds alone: input_ids are needed to find the image tokens")
        ids = input_ids.to(self.anatomy.model.device)
        mask = kwargs.get("attention_mask")
        present = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device, torch.bool)
        if present.shape != ids.shape:
            raise self.anatomy.refuse("an attention mask that does not match input_ids token for token")
        if not present[:, -1].all():
            raise InputError(
                "the batch is padded on the right, after which generate() gives wrong tokens: "
                'use padding_side="left", or uq.generate, which takes either'
            )
        has_pixels = any(kwargs.get(name) is not None and len(kwargs[name]) for name in _VISUAL_INPUTS)
        if has_pixels and not torch.isin(ids, ids.new_tensor(self.anatomy.image_tokens)).any():
            raise self.anatomy.refuse("an image that has no tokens of its own in input_ids")
        self._prefill = (PrefillTap(), ids, present)
        return self._prefill[0]

    def _mass_for(self, columns: int) -> Tensor:
        """A zeroed buffer that covers a step's keys: `columns`, or all the slots of a static cache."""
        if self._mass is None or self._mass.shape[-1] < columns:
            self._release_mass()
            layers = (self.prompt.cache.layers[index] for index in self.spec.layers)
            keys = max([columns, *(getattr(layer, "max_cache_len", 0) for layer in layers)])
            shape = self.spec.mass_shape(self.anatomy, len(self.prompt.ids), keys + -keys % _MASS_STEP)
            device = self.prompt.ids.device
            self._mass = (self._buffers or compiled.Buffers()).take(shape, device)
        return self._mass

    def _release_mass(self) -> None:
        if self._mass is not None and self._buffers is not None:
            self._buffers.give_back(self._mass)
        self._mass = None

    def on_outputs(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._prefill is not None:
            self._end_prefill(outputs, *self._prefill)
            self._prefill = None
        elif self._mass is not None:
            states = torch.stack([x[:, -1] for x in outputs.hidden_states], 1).float() if self.spec.detail else None
            self.steps.add_row(AnswerTotals(self._mass[..., : self.prompt.length].clone(), states))
            self._mass.zero_()
        if self.started:
            # A copy, since a CUDA graph writes every step's logits to one place.
            self._logits = outputs.logits[:, -1].clone() if self.beams == 1 else outputs.logits
            self.forwards += 1
        return original(outputs, *args, **kwargs)

    def _end_prefill(self, outputs: Any, tap: PrefillTap, ids: Tensor, present: Tensor) -> None:
        anatomy, cache = self.anatomy, outputs[CACHE]
        self.prompt = read_prompt(anatomy, tap, ids, present, cache, copy=self._buffers is not None)
        self.guard = caches.CacheGuard(anatomy, cache, ids.shape[1])
        shape = self.spec.mass_shape(anatomy, *ids.shape)
        self.steps = StepLog(torch.zeros(shape, dtype=torch.float32, device=ids.device))
        if self.beams > 1 or self.prefill_only:
            self.first_logits = outputs.logits[:, -1].clone()
        if self.spec.prompt_layer is not None:
            self.prompt_states = outputs.hidden_states[self.spec.prompt_layer].clone()

    def _on_tokens(self, input_ids: Tensor, done: Tensor, ended: Tensor) -> None:
        if self._logits is None:
            raise self.anatomy.refuse("a decoding loop other than greedy search, sampling or beam search")
        if self.beams > 1:  # beam search waits for the device at every step anyway
            candidates = len(input_ids) * self.beams // len(self.prompt.ids)
            for row in done.nonzero()[:, 0].tolist():
                answer = tuple(input_ids[row, self.prompt.length :].tolist())
                self.finished[row // candidates, answer] = bool(ended[row])
            return
        self.steps.add_token(self._logits, input_ids[:, -1].clone(), done, ended)
        self._logits = None
        if self.after_step is not None:
            self.after_step()
