"""Starting any captioner, and calling its forward pass as `generate()` would.

`generate()` knows how to start every captioner: its encoder, start tokens, positions and logits processors. So we
call it with `custom_generate`, and take over where its decoding loop would begin. We ask it for one beam, so that it
has not copied the prompt by then.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf import patching
from uqkernels.hf.backend import NAME, TAP
from uqkernels.hf.models.anatomy import CACHE
from uqkernels.hf.models.inputs import pad_left

GIT_RESUMES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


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


@dataclass
class Start:
    """What `generate()` had made ready when its decoding loop would have begun. `ids` is [B, P]."""

    decoder: Any
    ids: Tensor
    processors: Any
    generation_config: Any
    kwargs: dict[str, Any]


def start(model: Any, inputs: Mapping[str, Any], max_new_tokens: int, options: dict[str, Any]) -> Start:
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
    started = []

    def take_over(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Tensor:
        started.append(Start(model, input_ids, logits_processor, generation_config, rest))
        return input_ids

    model.generate(
        **_generation_inputs(model, inputs), **options, **fixed, do_sample=False, early_stopping=False,
        length_penalty=1.0, max_new_tokens=max_new_tokens, custom_generate=take_over,
    )  # fmt: skip
    return started.pop()


def forward(
    decoder: Any, ids: Tensor, kwargs: dict[str, Any], tap: Any, states: bool, all_logits: bool, **step: Any
) -> tuple[Any, Tensor | None]:
    """The model's output, and with `states` what it passed to its output projection."""
    config = decoder.config
    inputs = decoder.prepare_inputs_for_generation(ids, **step, **kwargs)
    if "logits_to_keep" in inputs:
        inputs["logits_to_keep"] = 0 if states or all_logits else 1
    if tap is not None and NAME in (config._attn_implementation, config.get_text_config()._attn_implementation):
        # VisionEncoderDecoder sorts keywords between its halves by their prefix.
        inputs[f"decoder_{TAP}" if config.model_type == "vision-encoder-decoder" else TAP] = tap
    if not states:
        return decoder(**inputs, return_dict=True), None
    with _head_input(decoder, last_logits_only=not all_logits) as seen:
        return decoder(**inputs, return_dict=True), seen[0]
