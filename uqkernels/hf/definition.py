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
    whole, count = with_answer(model, inputs, answer_ids), len(answer_ids)
    ids = whole["input_ids"]
    received = torch.zeros(ids.shape[1], dtype=torch.float64)

    def note_weights(module: Any, args: Any, output: Any) -> None:
        if isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "ndim", 0) == 4:
            received.add_(output[1][0, :, -count:].cpu().double().sum((0, 1)))

    def stats(mask: Tensor) -> tuple[list[float], list[float]]:
        logits = model(**{**whole, "attention_mask": mask}, use_cache=False, logits_to_keep=count + 1).logits
        logp = logits[0, -count - 1 : -1].cpu().double().log_softmax(-1)
        return torch.special.entr(logp.exp()).sum(-1).tolist(), logp[range(count), list(answer_ids)].tolist()

    with eager_decoder(model), suspended():
        with contextlib.ExitStack() as hooks:
            for module in model.get_decoder().modules():
                if type(module).__name__.endswith("Attention") and getattr(module, "layer_idx", -1) in layers:
                    hooks.callback(module.register_forward_hook(note_weights).remove)
            plain = stats(whole["attention_mask"])
        image = image_columns(model, inputs["input_ids"])
        if core is None:
            size = max(1, int(len(image) * mask_ratio)) if mask_ratio else 0
            core = sorted(sorted(image, key=lambda column: -received[column].item())[:size])
        masked = stats(whole["attention_mask"].index_fill(1, ids.new_tensor(core), 0))
    return Definition(*plain, *masked, received[image].tolist(), list(core))
