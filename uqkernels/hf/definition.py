"""VAUQ's definition, computed the slow way by the stock model under eager attention.

It shares nothing with the fast path, so that `doctor` and the tests can hold that path to it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.hf.fuse.forward import suspended


class Definition(NamedTuple):
    token_entropy: list[float]
    token_logprob: list[float]
    token_masked_entropy: list[float]
    token_masked_logprob: list[float]
    image_attention: list[float]
    core: list[int]


@contextlib.contextmanager
def eager_decoder(model: Any) -> Iterator[None]:
    """The vision tower is left as it is: under eager attention it is slow, and it is no part of the definition."""
    config = model.config.get_text_config(decoder=True)
    before, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = before


def with_answer(model: Any, inputs: Mapping[str, Any], answer_ids: Sequence[int]) -> dict[str, Any]:
    """The inputs of one pass over an unpadded prompt and its answer."""
    ids = torch.cat([inputs["input_ids"], inputs["input_ids"].new_tensor([answer_ids])], dim=1)
    whole = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # Type 0 is text, except that PaliGemma's is the prefix, whose tokens see each other both ways.
    text = int(model.config.model_type == "paligemma")
    types = {name: x for name, x in inputs.items() if name.endswith("token_type_ids")}
    whole.update({name: F.pad(x, (0, len(answer_ids)), value=text) for name, x in types.items()})
    # Left to itself, Qwen would derive a masked pass's positions from its mask.
    return {**whole, "position_ids": model._prepare_position_ids_for_generation(ids, dict(whole))}


def image_columns(model: Any, prompt: Tensor) -> list[int]:
    marks = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    return [column for column, token in enumerate(prompt[0].tolist()) if token in marks]


def _statistics(logits: Tensor, answer_ids: Sequence[int]) -> tuple[list[float], list[float]]:
    """From the `logits` [1, n, V] of a sequence that ends with the answer."""
    logp = logits[0, -len(answer_ids) - 1 : -1].cpu().double().log_softmax(-1)
    return torch.special.entr(logp.exp()).sum(-1).tolist(), logp[range(len(logp)), list(answer_ids)].tolist()


def _most_attended(image: list[int], received: Tensor, mask_ratio: float) -> list[int]:
    size = max(1, int(len(image) * mask_ratio)) if mask_ratio else 0
    return sorted(sorted(image, key=lambda column: -received[column].item())[:size])


def _with_an_encoder(
    model: Any,
    inputs: Mapping[str, Any],
    answer_ids: Sequence[int],
    layers: range,
    mask_ratio: float,
    core: Sequence[int] | None,
) -> Definition:
    """The attention is the decoder's cross-attention, and the core is hidden from that alone."""
    start = model.generate(**inputs, max_new_tokens=1, num_beams=1, do_sample=False)[:, :-1]
    whole = {**inputs, "decoder_input_ids": torch.cat([start, start.new_tensor([answer_ids])], 1), "use_cache": False}
    hidden: list[int] = []
    weights: list[Tensor] = []

    def hide(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        states = kwargs["encoder_hidden_states"]
        mask = start.new_ones(states.shape[:2]).index_fill(1, start.new_tensor(hidden), 0)
        return args, {**kwargs, "encoder_attention_mask": mask}

    def note_weights(module: Any, args: Any, output: Any) -> None:
        weights.append(output[1][0, :, -len(answer_ids) :].cpu().double().sum((0, 1)))

    decoder = getattr(model.get_decoder(), "decoder", model.get_decoder())  # Florence-2 returns all of its BART
    with eager_decoder(model), contextlib.ExitStack() as hooks:
        hooks.callback(decoder.register_forward_pre_hook(hide, with_kwargs=True).remove)
        for name, module in decoder.named_modules():
            if name.endswith(("encoder_attn", "crossattention")):
                hooks.callback(module.register_forward_hook(note_weights).remove)
        plain = _statistics(model(**whole).logits, answer_ids)
        received = torch.stack(weights)[layers.start : layers.stop].sum(0)
        image = image_columns(model, inputs["input_ids"]) if "input_ids" in inputs else list(range(len(received)))
        hidden += _most_attended(image, received, mask_ratio) if core is None else core
        return Definition(*plain, *_statistics(model(**whole).logits, answer_ids), received[image].tolist(), hidden)


@torch.no_grad()
def definition(
    model: Any,
    inputs: Mapping[str, Any],
    answer_ids: Sequence[int],
    layers: range,
    mask_ratio: float,
    core: Sequence[int] | None = None,
) -> Definition:
    """For one unpadded prompt. `core` replaces the choice by attention."""
    if model.config.is_encoder_decoder:
        return _with_an_encoder(model, inputs, answer_ids, layers, mask_ratio, core)
    whole, count = with_answer(model, inputs, answer_ids), len(answer_ids)
    ids = whole["input_ids"]
    received = torch.zeros(ids.shape[1], dtype=torch.float64)

    def note_weights(module: Any, args: Any, output: Any) -> None:
        if isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "ndim", 0) == 4:
            received.add_(output[1][0, :, -count:].cpu().double().sum((0, 1)))

    def stats(mask: Tensor) -> tuple[list[float], list[float]]:
        logits = model(**{**whole, "attention_mask": mask}, use_cache=False, logits_to_keep=count + 1).logits
        return _statistics(logits, answer_ids)

    with eager_decoder(model), suspended():
        with contextlib.ExitStack() as hooks:
            for module in model.get_decoder().modules():
                if type(module).__name__.endswith("Attention") and getattr(module, "layer_idx", -1) in layers:
                    hooks.callback(module.register_forward_hook(note_weights).remove)
            plain = stats(whole["attention_mask"])
        image = image_columns(model, inputs["input_ids"])
        core = _most_attended(image, received, mask_ratio) if core is None else core
        masked = stats(whole["attention_mask"].index_fill(1, ids.new_tensor(core), 0))
    return Definition(*plain, *masked, received[image].tolist(), list(core))
