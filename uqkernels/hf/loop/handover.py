"""Letting `generate()` read a prompt, and then taking over from it.

`generate()` knows each model's positions and each option's logits processor. So it starts as it would under
`uq.observe`. If the loop knows the model and the options, it is stopped after its prefill. Otherwise it runs on.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import GenerationMode, MaxLengthCriteria

from uqkernels.engine.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.engine.loop import Chooser, Generation, Processor
from uqkernels.engine.trace import PromptTokens, Trace
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.hf import patching
from uqkernels.hf.loop.adopting import adopt
from uqkernels.hf.loop.examining import loop_knows
from uqkernels.hf.loop.kept_prompts import KeptPrompts
from uqkernels.hf.loop.memory import Memory
from uqkernels.hf.loop.runner import Runner
from uqkernels.hf.loop.towers import tower_in_a_graph
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.observe.prefill import prompt_at_the_decoder
from uqkernels.hf.observe.prompt import RecordedPrompt, repeat
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.passes.engine import TransformersEngine

ROOM = 256  # tokens set aside for an answer at its start. A longer one takes more as it goes.
_LEFT_TO_GENERATE = (CACHE, "past_key_values", "custom_generate", "compile_config", "synced_gpus")


def _limit(criteria: Sequence[Any], prompt_length: int) -> int:
    """The caller's own `MaxLengthCriteria` takes the place of the settings' `max_length`."""
    return max(1, min(own.max_length for own in criteria if type(own) is MaxLengthCriteria) - prompt_length)


def for_copies(processors: Sequence[Any], count: int, rows: slice = slice(None)) -> list[Any]:
    """Logits processors for `count` continuations of each of the prompts `rows`."""
    copies = list(map(copy.copy, processors))
    for processor in copies:
        # The repetition penalty skips each row's padding.
        if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):
            processor.prompt_ignore_length = repeat(padding[rows], count)
    return copies


@dataclass(frozen=True)
class Prefilled:
    """B prompts in the loop's cache, and what `generate()` had prepared for going on from them.

    Attributes:
        logits: [B, V], for each answer's first token.
        states: [B, P, hidden], after `spec.prompt_layer` layers.
        config, processors, criteria: `generate()`'s settings, logits processors and stopping criteria.
        cached_tokens: how many of the prompt's tokens were not computed, since their keys had been kept.
    """

    anatomy: Anatomy
    spec: CaptureSpec
    prompt: RecordedPrompt
    host: PromptTokens
    logits: Tensor
    states: Tensor | None
    config: Any
    processors: Sequence[Processor]
    criteria: Sequence[Any]
    cached_tokens: int = 0

    @property
    def runner(self) -> Runner:
        return self.prompt.cache.runner

    @property
    def limit(self) -> int:
        """The most tokens in an answer."""
        return _limit(self.criteria, self.prompt.length)

    def repeated(self, count: int) -> "Prefilled":
        """With each prompt `count` times. The copies share its keys."""
        if count == 1:
            return self
        cache = replace(
            self.prompt.cache, sequences=[own.fork() for own in self.prompt.cache.sequences for _ in range(count)]
        )
        prompt = replace(self.prompt.repeated(count), cache=cache)
        return replace(
            self, prompt=prompt, processors=for_copies(self.processors, count),
            host=PromptTokens(*(repeat(x, count) for x in self.host)), logits=repeat(self.logits, count).contiguous(),
            states=None if self.states is None else repeat(self.states, count),
        )  # fmt: skip

    @torch.no_grad()
    def start(self, chooser: Chooser, closes: bool = False) -> Generation:
        """An answer for each prompt, whose first token has been chosen. `closes` is for the exact replay."""
        prompt, memory = self.prompt, self.runner.memory
        with memory.using():
            room = self.limit if memory.fixed else min(self.limit, ROOM)
            memory.reserve(room * len(prompt.ids))
            for sequence in prompt.cache.sequences:
                sequence.reserve(room)
        no_mass = prompt.ids.new_zeros(self.spec.mass_shape(self.anatomy.heads, *prompt.ids.shape), dtype=torch.float32)
        return Generation(
            prompt.cache.sequences, prompt.ids, self.host.ids, self.logits, chooser, self.processors, self.limit,
            self.spec.pass_options(self.anatomy.depth), no_mass, closes,
        )  # fmt: skip

    def trace(self, generation: Generation, rows: Sequence[int] | None = None) -> Trace:
        """Of some of the complete answers that `start` began, or of all. It does not wait for the device."""
        count, device = len(generation.sequences), self.prompt.ids.device
        rows = list(range(count) if rows is None else rows)
        index = to_device(rows, device)
        entropy, logprob = (
            to_device(
                pad_sequence([torch.tensor(values[row], dtype=torch.float32, device="cpu") for row in rows], True),
                device,
            )
            for values in (generation.entropy, generation.logprob)
        )
        totals = AnswerTotals(generation.mass, generation.states)
        engine = TransformersEngine(self.anatomy, self.prompt).for_answers(entropy.shape[1])
        trace = Trace(
            engine, self.spec, [self.prompt.layouts[row] for row in rows],
            [generation.token_ids[row] for row in rows], entropy, logprob,
            truncated=[not generation.endings[row] for row in rows],
            prompt_states=None if self.states is None else self.states[index], generated=True, control_tolerance=None,
            body=totals.select(index), last=totals.select(index + count),
            unfed=[number for number, row in enumerate(rows) if row not in generation.closed],
        )  # fmt: skip
        trace.host_prompt = PromptTokens(*(x[rows] for x in self.host))
        return trace


class _Stop(Exception):
    """Ends `generate()`."""


class Handover:
    """One call of `generate()`. Afterwards there is `prefilled`, or else `recorder` has watched it make `output`.

    Args:
        exact: as for `Recorder`.
        runs_on: without this, `generate()` is also stopped where the loop cannot take over, and there is neither.
        copies: how many answers each prompt will get.
        memory, kept: a server's cache, and the prompts that it has kept there.
    """

    def __init__(
        self,
        model: Any,
        anatomy: Anatomy,
        spec: CaptureSpec,
        exact: bool = False,
        runs_on: bool = True,
        copies: int = 1,
        memory: Memory | None = None,
        kept: KeptPrompts | None = None,
    ) -> None:
        self._model, self._runs_on, self._copies, self._memory, self._kept = model, runs_on, copies, memory, kept
        self.recorder = Recorder(model, anatomy, spec, exact=exact)
        own_generate = patching.instance_method(anatomy.model, "generate") is not None
        self.knows_model = self.recorder.is_stock and not own_generate and loop_knows(anatomy)
        self.prefilled: Prefilled | None = None
        self.output: Any = None
        self._prepared: dict[str, Any] = {}
        self._found: tuple[RecordedPrompt, Tensor, Tensor | None, int] | None = None

    def generate(self, **arguments: Any) -> Prefilled | None:
        anatomy = self.recorder.anatomy
        wanted = self.knows_model and all(arguments.get(name) in (None, False) for name in _LEFT_TO_GENERATE)
        if not wanted and not self._runs_on:
            return None
        methods: list[tuple[Any, str, patching.Handler]] = [
            (anatomy.model, "_get_logits_processor", self._on_processors),
            (anatomy.model, "_get_stopping_criteria", self._on_criteria),
            (anatomy.model, "_update_model_kwargs_for_generation", self._on_outputs),
        ]
        if self._kept is not None and wanted:
            self._ids = arguments["input_ids"], arguments.get("attention_mask")
            methods.append((anatomy.decoder, "_call_impl", self._on_decoder))
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(_Stop))
            stack.enter_context(self.recorder.attached())
            if wanted:
                stack.enter_context(patching.override_all(methods))
                stack.enter_context(tower_in_a_graph(anatomy))
            self.output = self._model.generate(**arguments)
        if self._found is not None:
            self.prefilled = self._take_over(*self._found)
        return self.prefilled

    def _on_processors(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._prepared.setdefault("processors", found := original(*args, **kwargs))
        return found

    def _on_criteria(self, original: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(generation_config, *args, **kwargs)
        self._prepared = {"criteria": list(found), "config": generation_config, **self._prepared}
        return found

    def _knows_options(self) -> bool:
        config = self._prepared["config"]
        return (
            config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
            and not self.recorder.has_candidates
            and config.cache_implementation in (None, "dynamic", "static")
            and config.compile_config is None
            and config.guidance_scale in (None, 1)
            and not config.output_scores  # which stopping criteria would be shown
            and any(type(own) is MaxLengthCriteria for own in self._prepared["criteria"])
        )

    def _on_decoder(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        (ids, mask), anatomy = self._ids, self.recorder.anatomy
        if self._kept is not None and len(ids) == 1 and self._knows_options():
            kept, self._kept, host_ids = self._kept, None, ids[0].tolist()
            if kept.may_have(host_ids):
                prompt, causal = prompt_at_the_decoder(anatomy, ids, mask, args, kwargs)
                self._found = kept.resume(prompt, host_ids, causal, self.recorder.spec.prompt_layer)
        if self._found is not None:
            raise _Stop
        return original(*args, **kwargs)

    def _on_outputs(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        updated, recorder = original(outputs, *args, **kwargs), self.recorder
        if recorder.started and recorder.forwards == 1:
            if self._knows_options() and recorder.prompt.cache is not None:
                logits = outputs.logits[:, -1].to(recorder.anatomy.device, copy=True)
                self._found = (recorder.prompt, logits, recorder.prompt_states, 0)
            if self._found is not None or not self._runs_on:
                raise _Stop
        return updated

    def _take_over(self, prompt: RecordedPrompt, logits: Tensor, states: Tensor | None, cached: int) -> Prefilled:
        recorder, host = self.recorder, PromptTokens(*to_host(prompt.ids, prompt.present, prompt.is_image))
        if not cached:
            room = min(_limit(self._prepared["criteria"], prompt.length), ROOM) * len(prompt.ids) * self._copies
            prompt = adopt(recorder.anatomy, prompt, room, self._memory)
        prefilled = Prefilled(
            recorder.anatomy, recorder.spec, prompt, host, logits, states, **self._prepared, cached_tokens=cached
        )
        return prefilled.repeated(self._copies)
