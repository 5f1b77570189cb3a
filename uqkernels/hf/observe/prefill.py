"""Making a `RecordedPrompt` from the forward passes of a prefill.

A prefill is one pass, or several if it is chunked. It may start after columns that the caller's cache already holds.
"""

import inspect
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_any

from uqkernels.engine.planning import PromptLayout
from uqkernels.errors import UnsupportedError
from uqkernels.hf.backend import TAP
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import CACHE, OWN_MASK_LAYERS, Anatomy
from uqkernels.hf.observe import caches
from uqkernels.hf.observe.embedding import PER_TOKEN, embed, named_arguments, token_inputs
from uqkernels.hf.observe.prompt import DEEPSTACK, PrefillTap, RecordedPrompt

# Every pass sets these anew.
_REBUILT = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep",
    "output_attentions", "output_hidden_states", CACHE, TAP, *DEEPSTACK, *PER_TOKEN,
}  # fmt: skip
# The processor's outputs that some models let through to a decoder that has no such parameter.
_STRAYS = {"token_type_ids", "mm_token_type_ids", "image_sizes", "pixel_attention_mask", "second_per_grid_ts"}


class _Piece(NamedTuple):
    """What one pass gave the decoder for its n columns."""

    start: int
    tokens: dict[str, Tensor]  # [B, n, ...]
    positions: Tensor  # [B, n] or [axes, B, n]
    deepstack: tuple[Tensor, list[Tensor]] | None
    blocks: Tensor | None  # [B, n], as in `Mask`


def _runs(numbers: list[int]) -> tuple[range, ...]:
    """The runs of one number, other than -1."""
    runs = (list(run) for number, run in itertools.groupby(range(len(numbers)), numbers.__getitem__) if number >= 0)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def _end_of(columns: Tensor) -> int:
    return max(columns.nonzero()[:, 0].tolist(), default=-1) + 1


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _decoder_arguments(anatomy: Anatomy, tap: PrefillTap) -> dict[str, Any]:
    if tap.kwargs is None:
        raise anatomy.refuse("a forward pass that does not hand its keyword arguments to its decoder")
    parameters = inspect.signature(type(anatomy.decoder).forward).parameters
    given = named_arguments(anatomy, tap.args, tap.kwargs)
    given = {name: x for name, x in given.items() if name in parameters or name not in _STRAYS}
    for name, value in given.items():
        # A setting is passed on as it is; a tensor would have to be cut to the rows of each pass.
        if name not in _REBUILT and tree_any(torch.is_tensor, value):
            kind = "cross-attention through" if "cross" in name or "encoder" in name else "the unknown"
            raise anatomy.refuse(f"{kind} decoder input {name!r}: see docs/architecture.md")
    return given


def image_in_the_cache(anatomy: Anatomy, can_use_keys: bool) -> UnsupportedError:
    cached = 'use VAUQConfig(replay="cached"), which needs only its keys, or ' if can_use_keys else ""
    return anatomy.refuse(
        "an image that was already in the cache, since the exact replay lacks its embeddings: "
        f"{cached}pass the whole conversation with an empty cache"
    )


def prefill_in_parts(anatomy: Anatomy) -> UnsupportedError:
    return anatomy.refuse(
        "tokens that should see each other both ways, and did not in a prefill that came in parts: "
        "pass the whole conversation with an empty cache, and leave prefill_chunk_size unset"
    )


class PrefillReader:
    """Give it the tap of each pass before the next one runs, and then ask for the `prompt`.

    `ids` and `present` [B, P] cover the whole prompt, of which the cache holds `known` columns beforehand. With `copy`,
    it copies what a CUDA graph would overwrite at its next run.
    """

    def __init__(self, anatomy: Anatomy, ids: Tensor, present: Tensor, known: int = 0, copy: bool = False) -> None:
        self.anatomy, self.ids, self.present, self.known, self._copy = anatomy, ids, present, known, copy
        self.is_image = torch.isin(ids, ids.new_tensor(anatomy.image_tokens)) & present
        self._end, self._readable, self._keys_lost = known, True, False
        self._pieces: list[_Piece] = []
        self._masks: dict[int, Mask] = {}
        self._sliding: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def columns_with(self, fed: Tensor) -> int:
        """The columns that the cache holds once the next pass has run. `fed` is all of `ids`, or the next chunk."""
        return min(self._end + fed.shape[1], self.ids.shape[1])

    def add(self, tap: PrefillTap, cache: Any, ran: bool = True) -> None:
        """Unless the pass `ran`, the tap has only the decoder's inputs."""
        anatomy, device, start = self.anatomy, self.ids.device, self._end
        given = _decoder_arguments(anatomy, tap)
        tokens = {name: x.to(device, copy=self._copy) for name, x in token_inputs(anatomy, given).items()}
        batch, count = tokens["inputs_embeds"].shape[:2]
        self._end += count
        if batch != len(self.ids) or self._end > self.ids.shape[1]:
            raise self._mismatch()
        if ran:
            self._readable = self._readable and caches.is_readable(anatomy, cache)
            self._read_layers(tap, given.get("attention_mask"), cache, start)
        self._settings = {name: value for name, value in given.items() if name not in _REBUILT}

        positions = given.get("position_ids", torch.arange(start, self._end, device=device)[None])
        positions = positions.to(device, copy=self._copy).expand(*positions.shape[:-2], batch, count)
        deepstack = blocks = None
        if DEEPSTACK[1] in given:
            where, *features = (x.to(device, copy=self._copy) for x in (given[DEEPSTACK[0]], *given[DEEPSTACK[1]]))
            deepstack = (where, features)
        for mask in self._masks.values():
            if mask.blocks is not None:
                blocks = mask.blocks[:, start - mask.offset : self._end - mask.offset].to(device)
        self._pieces.append(_Piece(start, tokens, positions, deepstack, blocks))

    def _mismatch(self) -> UnsupportedError:
        hint = ": beside a prefilled cache, pass the input_ids of the whole conversation" if self.known else ""
        return self.anatomy.refuse(f"a decoder sequence that does not match input_ids token for token{hint}")

    def _read_layers(self, tap: PrefillTap, given_mask: Any, cache: Any, start: int) -> None:
        anatomy, self._masks = self.anatomy, {}
        if tuple(call[0] for call in tap.calls) != anatomy.attention_layers:
            raise anatomy.refuse("layers that do not each call the attention backend once")
        is_plain = given_mask is None or getattr(given_mask, "ndim", 0) == 2
        shown = {id(given_mask): (given_mask, 0)} if is_plain else {}  # each mask of keys, and its first column
        for layer, (_, obstacle, mask, k, v) in zip(anatomy.attention_layers, tap.calls, strict=True):
            if obstacle is not None and "dropout" in obstacle:
                raise anatomy.refuse(obstacle)
            self._readable = self._readable and obstacle is None
            if not isinstance(mask, Mask):  # A pass over the whole sequence gets it again, if the decoder made it.
                if not is_plain and anatomy.layer_kinds[layer] not in OWN_MASK_LAYERS:
                    raise anatomy.refuse("a custom attention mask: pass one of shape [batch, length]")
                continue
            if not mask.causal:
                raise anatomy.refuse("a decoder that is not causal")
            if not self._masks:
                shown.clear()  # each check waits for the device
            self._masks[layer], shown[id(mask.key_mask)] = mask, (mask.key_mask, mask.offset)
            self._readable = self._readable and not (mask.blocks is not None and anatomy.recurrent)
            if self._readable and layer not in anatomy.shared_keys:
                self._read_keys(layer, cache, k, v, slice(start - mask.offset, self._end - mask.offset), mask.offset)
        for key_mask, first in shown.values():
            present = self.present[:, first : self._end]
            seen = torch.ones_like(present) if key_mask is None else key_mask[:, : present.shape[1]].to(present)
            if not present.equal(seen):
                raise anatomy.refuse(
                    "an attention mask that a hook or a wrapper changed on its way: pass it among the inputs"
                )

    def _read_keys(self, layer: int, cache: Any, k: Tensor, v: Tensor, new: slice, dropped: int) -> None:
        """Where the cache slides, keep the slots `new` of `k` and `v`, and the first time any before them too."""
        held = cache.layers[layer] if layer < len(cache.layers) else None
        if held is None or not held.is_sliding or held.keys.shape[1::2] != k.shape[1::2]:
            # Under autocast, the backend has cast the keys to the values' dtype.
            was_cast = held is not None and held.keys.dtype != k.dtype and held.keys.shape == k.shape
            self._readable = held is not None and held.values is v and (held.keys is k or was_cast)
        elif layer in self._sliding:
            self._sliding[layer].append((k[:, :, new].clone(), v[:, :, new].clone()))
        else:
            k, v = (F.pad(x[:, :, : new.stop], (0, 0, dropped, 0)) for x in (k, v))
            self._sliding[layer], self._keys_lost = [(k, v)], self._keys_lost or dropped > 0

    def _tokens(self) -> dict[str, Tensor]:
        """The cached columns get the inputs that text would have, which are wrong for an image's."""
        anatomy, last = self.anatomy, self._pieces[-1].tokens
        more = last.keys() - {"inputs_embeds"}
        # Answers are embedded by us, so the model must do no more to a text token than we do.
        text, ours = ~self.is_image[:, -1], embed(anatomy, self.ids[:, -1:].where(~self.is_image[:, -1:], 0), more)
        theirs = last["inputs_embeds"][:, -1:]
        if not torch.allclose(theirs[text], ours["inputs_embeds"][text].to(theirs.dtype), rtol=1e-2, equal_nan=True):
            raise anatomy.refuse("text embeddings that differ from get_input_embeddings()")
        parts = [piece.tokens for piece in self._pieces]
        if self.known:
            parts.insert(0, embed(anatomy, self.ids.where(~self.is_image, 0)[:, : self.known], more))
        return {name: _joined([part[name].to(x.dtype) for part in parts], 1) for name, x in last.items()}

    def _positions(self) -> Tensor:
        """The cached columns are counted back from the first new token, which is right up to the nearest image."""
        positions = _joined([piece.positions for piece in self._pieces], -1)
        if not self.known:
            return positions
        first = self.present[:, self.known :].long().argmax(1, keepdim=True)
        to_go = self.present[:, : self.known].flip(1).cumsum(1).flip(1)
        start = positions.gather(-1, first.expand(*positions.shape[:-1], 1))
        return torch.cat([(start - to_go).clamp(min=0), positions], -1)

    def _deepstack(self) -> tuple[Tensor, list[Tensor]] | None:
        found = [(piece.start, *piece.deepstack) for piece in self._pieces if piece.deepstack is not None]
        if not found or (len(self._pieces) == 1 and not self.known):
            return self._pieces[0].deepstack
        rows, count = torch.full_like(self.ids, -1), 0  # for each column, its row among all the pieces' features
        for start, where, features in found:
            own = torch.arange(count, count := count + len(features[0]), device=rows.device)
            rows[:, start : start + where.shape[1]][where] = own
        levels = zip(*(features for _, _, features in found), strict=True)
        return rows >= 0, [torch.cat(level)[rows[rows >= 0]] for level in levels]

    def _blocks(self) -> Tensor | None:
        if all(piece.blocks is None for piece in self._pieces):
            return None
        blocks = torch.full_like(self.ids, -1)
        for piece in self._pieces:
            if piece.blocks is not None:
                blocks[:, piece.start : piece.start + piece.blocks.shape[1]] = piece.blocks
        starts = [piece.start for piece in self._pieces if piece.start]
        if starts and (
            any((self.is_image[:, start - 1] & self.is_image[:, start]).any() for start in starts)
            or not (blocks >= 0)[:, self.known :].equal(self.is_image[:, self.known :])
        ):
            raise prefill_in_parts(self.anatomy)
        return blocks

    def prompt(self, cache: Any, length: int | None = None) -> RecordedPrompt:
        """With `length`, the prompt is only that many of the columns, and the cache is not used."""
        if self._end != self.ids.shape[1]:
            raise self._mismatch()
        anatomy, blocks, own = self.anatomy, self._blocks(), slice(length)
        tokens = {name: x[:, own] for name, x in self._tokens().items()}
        ids, present, is_image = (x[:, own] for x in (self.ids, self.present, self.is_image))
        runs = [()] * len(ids) if blocks is None else list(map(_runs, blocks[:, own].tolist()))
        layouts, known_from = [], []
        for sequence, (padding, images) in enumerate(torch.stack([~present, is_image], dim=1).cpu()):
            hidden = frozenset(padding.nonzero()[:, 0].tolist())
            layouts.append(
                PromptLayout(sequence, ids.shape[1], _end_of(images), hidden, runs[sequence], anatomy.recurrent)
            )
            known_from.append(self.known if self._keys_lost else _end_of(images[: self.known]))
        masks = {
            layer: mask if mask.blocks is None else replace(mask, blocks=blocks) for layer, mask in self._masks.items()
        }
        evicted = {
            layer: (_joined([k for k, _ in parts], 2), _joined([v for _, v in parts], 2))
            for layer, parts in self._sliding.items()
        }
        autocast = torch.get_autocast_dtype(ids.device.type) if torch.is_autocast_enabled(ids.device.type) else None
        prompt = RecordedPrompt(
            ids, present, is_image, tokens.pop("inputs_embeds"), self._positions()[..., own], self._deepstack(),
            self._settings, masks, evicted, cache, layouts, tokens, anatomy.shared_keys, known_from, autocast,
        )  # fmt: skip
        return prompt.reaching(anatomy, 0) if self._readable and length is None else prompt.without_cache()


def read_prompt(anatomy: Anatomy, tap: PrefillTap, ids: Tensor, present: Tensor, cache: Any) -> RecordedPrompt:
    """For a prefill of one pass into an empty cache, which side passes must be able to read."""
    reader = PrefillReader(anatomy, ids, present)
    reader.add(tap, cache)
    if (prompt := reader.prompt(cache)).cache is None:
        raise anatomy.refuse("attention whose keys a side pass cannot read from the cache")
    return prompt


def prompt_at_the_decoder(
    anatomy: Anatomy, ids: Tensor, mask: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[RecordedPrompt, bool]:
    """A prompt with no masks and no cache, from the decoder's arguments, and whether its mask is plainly causal."""
    ids, tap = ids.to(anatomy.device), PrefillTap()
    reader = PrefillReader(anatomy, ids, (torch.ones_like(ids) if mask is None else mask).to(ids.device, torch.bool))
    tap.enter_decoder(args, kwargs)
    reader.add(tap, None, ran=False)
    given = named_arguments(anatomy, args, kwargs).get("attention_mask")
    return reader.prompt(None), given is None or getattr(given, "ndim", 0) == 2
