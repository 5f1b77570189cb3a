"""What the prefill shows of a prompt: all that a later pass needs to run the decoder on any of its rows."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any

from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import CACHE, Anatomy

# Qwen3-VL adds image features to the image rows after each of its first layers.
_DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")
# Every pass sets these anew.
_REBUILT = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict",
    "output_attentions", "output_hidden_states", CACHE, TAP, *_DEEPSTACK,
}  # fmt: skip
# The processor's outputs that some models let through to a decoder that has no such parameter.
_STRAYS = {"token_type_ids", "mm_token_type_ids", "image_sizes", "pixel_attention_mask", "second_per_grid_ts"}


class PrefillTap:
    """Notes the decoder's inputs and each layer's attention call. It must stay traceable by `torch.compile`."""

    def __init__(self) -> None:
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] | None = None
        self.calls: list[tuple[int | None, str | None, Any, Tensor, Tensor]] = []

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, {name: value for name, value in kwargs.items() if name != TAP}

    def attend(self, call: Call) -> Tensor:
        if self.kwargs is not None:  # the vision tower runs before the decoder
            self.calls.append((call.layer, call.obstacle(), call.mask, call.k, call.v))
        return call.run()


@dataclass(frozen=True)
class RecordedPrompt:
    """A left-padded batch of P columns. `rows` picks one of its prompts for each answer."""

    ids: Tensor  # [B, P]
    present: Tensor  # bool [B, P], False on padding
    is_image: Tensor  # bool [B, P]
    embeds: Tensor  # [prompts, P, hidden]
    positions: Tensor  # [B, P], or [axes, B, P] for multimodal RoPE
    deepstack: tuple[Tensor, list[Tensor]] | None
    settings: dict[str, Any]  # the decoder's other arguments
    masks: dict[int, Mask]  # by layer
    evicted: dict[int, tuple[Tensor, Tensor]]  # by layer: the prompt's keys and values, where the cache slides
    cache: Any
    rows: Tensor | None = None

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def select(self, rows: Tensor) -> "RecordedPrompt":
        return replace(
            self,
            ids=self.ids[rows],
            present=self.present[rows],
            is_image=self.is_image[rows],
            positions=self.positions[..., rows, :],
            rows=rows if self.rows is None else self.rows[rows],
        )

    def at(self, x: Tensor, columns: Tensor) -> Tensor:
        """x [prompts, P, ...] at each answer's `columns` [B, Q]."""
        rows = torch.arange(len(self.ids), device=x.device) if self.rows is None else self.rows
        return x[rows[:, None], columns]

    def keys(self, layer: int, count: int) -> tuple[Tensor, Tensor]:
        """The keys and values of the first `count` columns, [B, Hkv, count, D]."""
        k, v = self.evicted.get(layer) or (self.cache.layers[layer].keys, self.cache.layers[layer].values)
        rows = slice(None) if self.rows is None else self.rows
        return k[rows, :, :count], v[rows, :, :count]

    def blocks(self) -> Tensor | None:
        """[prompts, >= P]: the bidirectional block of each column, or -1."""
        return next((mask.blocks for mask in self.masks.values() if mask.blocks is not None), None)

    def decoder_inputs(self, columns: Tensor, answer_embeds: Tensor, answer_start: int) -> dict[str, Any]:
        """For the prompt's `columns` [B, Q], then answer tokens [B, T, hidden] from index `answer_start` on."""
        count = answer_embeds.shape[1]
        steps = torch.arange(answer_start + 1, answer_start + 1 + count, device=columns.device)
        own = self.positions.gather(-1, columns.expand(*self.positions.shape[:-1], -1))
        inputs = {
            **self.settings,
            "inputs_embeds": torch.cat([self.at(self.embeds, columns), answer_embeds], dim=1),
            "position_ids": torch.cat([own, self.positions[..., -1:] + steps], dim=-1),
        }
        if self.deepstack is not None and columns.numel():
            where, features = self.deepstack
            chosen = self.at(where, columns)
            index = self.at(where.flatten().cumsum(0).view_as(where) - 1, columns)[chosen]
            chosen = torch.nn.functional.pad(chosen, (0, count))
            inputs.update(zip(_DEEPSTACK, (chosen, [level[index] for level in features]), strict=True))
        return inputs


def _decoder_arguments(anatomy: Anatomy, tap: PrefillTap) -> dict[str, Any]:
    if tap.kwargs is None:
        raise anatomy.refuse("a forward pass that does not hand its keyword arguments to its decoder")
    parameters = inspect.signature(type(anatomy.decoder).forward).parameters
    given = {**dict(zip(list(parameters)[1:], tap.args, strict=False)), **tap.kwargs}
    given = {name: x for name, x in given.items() if x is not None and (name in parameters or name not in _STRAYS)}
    for name, value in given.items():
        # A setting is passed on as it is; a tensor would have to be cut to the rows of each pass.
        if name not in _REBUILT and tree_any(torch.is_tensor, value):
            kind = "cross-attention through" if "cross" in name or "encoder" in name else "the unknown"
            raise anatomy.refuse(f"{kind} decoder input {name!r}")
    return given


def _layers(
    anatomy: Anatomy, tap: PrefillTap, cache: Any, length: int
) -> tuple[dict[int, Mask], dict[int, tuple[Tensor, Tensor]]]:
    if tuple(call[0] for call in tap.calls) != anatomy.attention_layers:
        raise anatomy.refuse("layers that do not each call the attention backend once")
    masks, evicted = {}, {}
    for layer, (_, obstacle, mask, k, v) in zip(anatomy.attention_layers, tap.calls, strict=True):
        if obstacle is not None:
            raise anatomy.refuse(obstacle)
        if not mask.causal or (mask.blocks is not None and anatomy.recurrent):
            raise anatomy.refuse("a decoder that is not causal")
        held = cache.layers[layer] if layer < len(cache.layers) else None
        if held is not None and held.is_sliding and held.keys.shape[1::2] == k.shape[1::2]:
            evicted[layer] = (k[:, :, :length].clone(), v[:, :, :length].clone())
        elif held is None or held.keys is not k or held.values is not v:
            raise anatomy.refuse("attention over other keys than its cache holds")
        masks[layer] = mask
    return masks, evicted


def read_prompt(
    anatomy: Anatomy, tap: PrefillTap, ids: Tensor, present: Tensor, cache: Any, own: bool
) -> RecordedPrompt:
    """After the prefill. With `own`, copy what a CUDA graph would overwrite at its next run."""
    given = _decoder_arguments(anatomy, tap)
    masks, evicted = _layers(anatomy, tap, cache, ids.shape[1])
    embed = anatomy.model.get_input_embeddings()
    embeds = given["inputs_embeds"] if "inputs_embeds" in given else embed(given["input_ids"])
    if embeds.shape[:2] != ids.shape:
        raise anatomy.refuse("a decoder sequence that does not match input_ids token for token")
    is_image = torch.isin(ids, ids.new_tensor(anatomy.image_tokens)) & present
    # Answers are embedded by us, so the model must do no more to a text token than look it up.
    text = ~is_image[:, -1]
    if not torch.allclose(embeds[:, -1][text], embed(ids[:, -1][text]).to(embeds.dtype), rtol=1e-2, equal_nan=True):
        raise anatomy.refuse("text embeddings that differ from get_input_embeddings()")

    positions = given.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
    deepstack = None
    if _DEEPSTACK[1] in given:
        where, features = (given[name] for name in _DEEPSTACK)
        deepstack = (where.clone(), [level.clone() for level in features]) if own else (where, features)
    if own:
        embeds, positions = embeds.clone(), positions.clone()
    positions = positions.expand(*positions.shape[:-2], *ids.shape)
    settings = {name: value for name, value in given.items() if name not in _REBUILT}
    return RecordedPrompt(ids, present, is_image, embeds, positions, deepstack, settings, masks, evicted, cache)
