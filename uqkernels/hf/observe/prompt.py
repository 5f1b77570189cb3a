"""What is kept of a prefill: the decoder's inputs, so that a side pass can compute any of the prompt's tokens again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels.engine.cache import CachedBatch
from uqkernels.engine.planning import PromptLayout
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy

# Qwen3-VL adds image features to the image rows after each of its first layers.
DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")
_ROOM_FOR_QUESTIONS = 256  # columns that a claim's segments may take beyond the answer


def repeat(x: Tensor, count: int, dim: int = 0) -> Tensor:
    """`repeat_interleave`, as a view where there is one prompt."""
    if x.shape[dim] == 1:
        return x.expand(*(count if axis == dim % x.dim() else -1 for axis in range(x.dim())))
    return x.repeat_interleave(count, dim)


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
    """A batch of B prompts, padded on the left to P columns, and the cache that holds them.

    Without a `cache` that a side pass can read, each pass runs over a whole sequence, from its first token.
    """

    ids: Tensor  # [B, P]
    present: Tensor  # bool [B, P], False on padding
    is_image: Tensor  # bool [B, P]
    embeds: Tensor  # [B, P, hidden]
    positions: Tensor  # [B, P], or [axes, B, P] for multimodal RoPE
    deepstack: tuple[Tensor, list[Tensor]] | None
    settings: dict[str, Any]  # the decoder's other arguments
    masks: dict[int, Mask]  # by layer, unless that layer's mask is a tensor
    evicted: dict[int, tuple[Tensor, Tensor]]  # by layer: the prompt's keys and values, where the cache slides
    cache: Any  # transformers', or a `CachedBatch` once the prompts are on the loop
    layouts: list[PromptLayout]
    per_token: dict[str, Tensor] = field(default_factory=dict)  # the decoder's other inputs of shape [B, P, ...]
    shared_keys: dict[int, int] = field(default_factory=dict)  # as `Anatomy.shared_keys`
    # After a prefilled cache: each prompt's first column that can be computed again. Before it lies an image whose
    # embeddings we never saw, or text whose keys a sliding window had dropped.
    known_from: Sequence[int] = ()
    autocast: torch.dtype | None = None

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def repeated(self, count: int) -> "RecordedPrompt":
        """With each prompt `count` times. The cache stays as it is, for the caller to replace."""
        ids, present, is_image, embeds = (
            repeat(x, count) for x in (self.ids, self.present, self.is_image, self.embeds)
        )
        deepstack = self.deepstack
        if deepstack is not None:
            where = repeat(deepstack[0], count)
            rows = repeat(deepstack[0].flatten().cumsum(0).view_as(deepstack[0]) - 1, count)[where]
            deepstack = where.contiguous(), [x[rows] for x in deepstack[1]]
        layouts = [layout for layout in self.layouts for _ in range(count)]
        masks = {
            i: x if x.blocks is None else replace(x, blocks=repeat(x.blocks, count)) for i, x in self.masks.items()
        }
        return replace(
            self, ids=ids, present=present, is_image=is_image, embeds=embeds, deepstack=deepstack,
            positions=repeat(self.positions, count, -2), masks=masks,
            layouts=[replace(layout, sequence=index) for index, layout in enumerate(layouts)],
            per_token={name: repeat(x, count) for name, x in self.per_token.items()},
            known_from=[first for first in self.known_from for _ in range(count)],
        )  # fmt: skip

    def without_cache(self) -> "RecordedPrompt":
        layouts = [replace(layout, recurrent=True) for layout in self.layouts]
        return replace(self, cache=None, evicted={}, layouts=layouts)

    def reaching(self, anatomy: Anatomy, answer_tokens: int) -> "RecordedPrompt":
        """This prompt, without its cache if so long an answer would take it past the model's `plain_length`."""
        limit = anatomy.plain_length
        fits = limit is None or self.length + answer_tokens + _ROOM_FOR_QUESTIONS <= limit
        return self if fits or self.cache is None else self.without_cache()

    def cached(self, layer: int, end: int) -> tuple[Tensor, Tensor, int]:
        """Views of a layer's keys and values [B, Hkv, n, D] up to column `end`, and the column that they start in.

        On the loop's cache they are its pages, which need a block table.
        """
        layer = self.shared_keys.get(layer, layer)
        if isinstance(self.cache, CachedBatch):
            return *self.cache.keys.pages(layer), 0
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
