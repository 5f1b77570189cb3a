"""What a model hands to its decoder for each token: an embedding, and in some families more."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from uqkernels.hf.backend import TAP
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe import hooks

# Gemma 3n's and Gemma 4's embeddings for each layer, and the ids from which Qwen4 makes n-grams.
PER_TOKEN = ("per_layer_inputs", "ple_input_ids")


def named_arguments(anatomy: Anatomy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those arguments of a call of the decoder that are not None."""
    names = list(inspect.signature(type(anatomy.decoder).forward).parameters)[1:]
    return {name: x for name, x in {**dict(zip(names, args, strict=False)), **kwargs}.items() if x is not None}


def token_inputs(anatomy: Anatomy, given: dict[str, Any]) -> dict[str, Tensor]:
    """`inputs_embeds` and any of `PER_TOKEN`, for a decoder that was `given` them or the ids to make them from."""
    found = {name: given[name] for name in ("inputs_embeds", *PER_TOKEN) if name in given}
    if "inputs_embeds" not in found:
        found["inputs_embeds"] = anatomy.model.get_input_embeddings()(given["input_ids"])
        if getattr(anatomy.text_config, "hidden_size_per_layer_input", 0):
            look_up = anatomy.decoder.get_per_layer_inputs  # type: ignore[operator]
            others = list(inspect.signature(look_up).parameters)[1:]  # type: ignore[arg-type]
            found["per_layer_inputs"] = look_up(given["input_ids"], **dict.fromkeys(others))  # type: ignore[operator]
    return found


class _AtTheDecoder(Exception):
    """As a tap, it ends a forward pass where the decoder would begin."""

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _AtTheDecoder(args, kwargs)


def embed(anatomy: Anatomy, ids: Tensor, more: Collection[str]) -> dict[str, Tensor]:
    """`token_inputs` for the text tokens `ids` [B, T], on their device. `more` names those that the prompt had."""
    if not more:
        return {"inputs_embeds": anatomy.model.get_input_embeddings()(ids).to(ids.device)}
    # Only the model knows how it makes them. Gemma 3n even takes some text tokens' embeddings from its vision tower.
    model, rest = anatomy.model, {"attention_mask": torch.ones_like(ids), "position_ids": torch.zeros_like(ids)}
    try:
        with hooks.decoder_inputs_shown(anatomy.decoder):
            type(model).forward(model, input_ids=ids, use_cache=False, **rest, **{TAP: _AtTheDecoder()})
    except _AtTheDecoder as reached:
        found = token_inputs(anatomy, named_arguments(anatomy, *reached.args))
        return {name: x.to(ids.device) for name, x in found.items()}
    raise anatomy.refuse("a forward pass that does not hand its keyword arguments to its decoder")
