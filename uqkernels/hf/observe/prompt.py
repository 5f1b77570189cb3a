"""What is kept of a prefill: the decoder's inputs, so that a side pass can compute any of the prompt's tokens again."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any

from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.passes.planning import PromptLayout

# Qwen3-VL adds image features to the image rows after each of its first layers.
DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")
# Every pass sets these anew.
_REBUILT = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict",
    "output_attentions", "output_hidden_states", CACHE, TAP, *DEEPSTACK,
}  # fmt: skip
# The processor's outputs that some models let through to a decoder that has no such parameter.
_STRAYS = {"token_type_ids", "mm_token_type_ids", "image_sizes", "pixel_attention_mask", "second_per_grid_ts"}


class PrefillTap:
    """Records the decoder's inputs and each layer's attention call. It must stay traceable by `torch.compile`."""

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
    """A batch of B prompts, padded on the left to P columns, and the cache that holds them."""

    ids: Tensor  # [B, P]
    present: Tensor  # bool [B, P], False on padding
    is_image: Tensor  # bool [B, P]
    embeds: Tensor  # [B, P, hidden]
    positions: Tensor  # [B, P], or [axes, B, P] for multimodal RoPE
    deepstack: tuple[Tensor, list[Tensor]] | None
    settings: dict[str, Any]  # the decoder's other arguments
    masks: dict[int, Mask]  # by layer
    evicted: dict[int, tuple[Tensor, Tensor]]  # by layer: the prompt's keys and values, where the cache slides
    cache: Any
    layouts: list[PromptLayout]

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def cached(self, layer: int, end: int) -> tuple[Tensor, Tensor, int]:
        """Views of a layer's keys and values [B, Hkv, n, D] up to column `end`, and the column that they start in."""
        held, first = self.cache.layers[layer], 0
        k, v = held.keys, held.values
        if layer in self.evicted and end <= self.length:
            k, v = self.evicted[layer]
        elif layer in self.evicted:
            first = self._dropped(layer)
        return k[:, :, : end - first], v[:, :, : end - first], first

    def _dropped(self, layer: int) -> int:
        held = self.cache.layers[layer]
        return max(0, int(held.get_seq_length()) - held.keys.shape[2])

    def cache_is_whole(self) -> bool:
        """False once a sliding window has dropped its first keys."""
        return not any(map(self._dropped, self.evicted))


def _runs(numbers: list[int]) -> tuple[range, ...]:
    """The runs of one number, other than -1."""
    runs = (list(run) for number, run in itertools.groupby(range(len(numbers)), numbers.__getitem__) if number >= 0)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def _layouts(anatomy: Anatomy, present: Tensor, is_image: Tensor, masks: dict[int, Mask]) -> list[PromptLayout]:
    batch, length = present.shape
    blocks: list[list[int]] = next(
        (mask.blocks[:, :length].tolist() for mask in masks.values() if mask.blocks is not None), [[]] * batch
    )
    return [
        PromptLayout(
            sequence,
            length,
            image_end=max(images.nonzero()[:, 0].tolist(), default=-1) + 1,
            padding=frozenset(padding.nonzero()[:, 0].tolist()),
            blocks=_runs(blocks[sequence]),
            recurrent=anatomy.recurrent,
        )
        for sequence, (padding, images) in enumerate(torch.stack([~present, is_image], dim=1).cpu())
    ]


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
    anatomy: Anatomy, tap: PrefillTap, ids: Tensor, present: Tensor, cache: Any, copy: bool
) -> RecordedPrompt:
    """After the prefill. With `copy`, copy what a CUDA graph would overwrite at its next run."""
    given = _decoder_arguments(anatomy, tap)
    masks, evicted = _layers(anatomy, tap, cache, ids.shape[1])
    for mask in {id(mask): mask for mask in masks.values()}.values():
        if not present.equal(
            torch.ones_like(present) if mask.key_mask is None else mask.key_mask[:, : ids.shape[1]].bool()
        ):
            raise anatomy.refuse("an attention mask that a hook or a wrapper changed on its way to the decoder")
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
    if DEEPSTACK[1] in given:
        where, features = (given[name] for name in DEEPSTACK)
        deepstack = (where.clone(), [level.clone() for level in features]) if copy else (where, features)
    if copy:
        embeds, positions = embeds.clone(), positions.clone()
    positions = positions.expand(*positions.shape[:-2], *ids.shape)
    settings = {name: value for name, value in given.items() if name not in _REBUILT}
    layouts = _layouts(anatomy, present, is_image, masks)
    return RecordedPrompt(
        ids, present, is_image, embeds, positions, deepstack, settings, masks, evicted, cache, layouts
    )
