"""The keys of recent prompts and their answers, so that a prompt which starts like one of them computes only its rest.

Equal token ids do not mean equal images. So prompts are also compared by their embeddings and positions.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engine.cache import CachedSequence
from uqkernels.engine.segments import PassOptions
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.hf.loop.adopting import offsets_of
from uqkernels.hf.loop.calling import Calling
from uqkernels.hf.loop.runner import Runner, RunnerBatch
from uqkernels.hf.mask import Mask
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes.engine import TransformersEngine

# Less than this is not worth the loss of the prefill's own attention kernel.
_FEWEST_TOKENS, _LEAST_SHARE = 16, 1 / 8


@dataclass(frozen=True, eq=False)
class _Kept:
    ids: list[int]  # one for each column of `sequence`
    sequence: CachedSequence
    embeds: Tensor  # [P, hidden], of the prompt alone
    positions: Tensor  # [axes, len(ids)]
    states: Tensor | None  # [P, hidden], for the lens
    masks: dict[int, Mask]
    blocks: tuple[range, ...]
    runner: Runner
    weights: Any  # what the runner knew of the decoder when these keys were computed


def _common(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _cut(x: Tensor, length: int, fill: int = 0) -> Tensor:
    """`x` [n, ...] with `length` rows."""
    return F.pad(x[:length], (0, 0) * (x.dim() - 1) + (0, max(0, length - len(x))), value=fill)


class KeptPrompts:
    """Keeps up to `max_tokens` in all, of the most recently used sequences. It serves one thread."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._kept: list[_Kept] = []  # the newest last

    @property
    def tokens(self) -> int:
        return sum(len(own.ids) for own in self._kept)

    def keep(
        self, prompt: RecordedPrompt, ids: list[int], states: Tensor | None, row: int = 0, replacing: object = None
    ) -> object:
        """Keep as many of `ids`, a prompt and its answer so far, as sequence `row` holds. Returns a handle."""
        runner, layout = prompt.cache.runner, prompt.layouts[row]
        sequence = prompt.cache.sequences[row].fork(min(len(ids), self._max_tokens))
        self._kept = [own for own in self._kept if own is not replacing]
        runner.examine()
        if len(sequence) < _FEWEST_TOKENS or layout.padding or runner.examined is None:
            return None
        length, positions = min(len(sequence), prompt.length), prompt.positions[..., row, :].reshape(-1, prompt.length)
        later = to_device(
            sequence.offsets[:, None] + np.arange(length, len(sequence)), positions.device, positions.dtype
        )
        kept = _Kept(
            ids[: len(sequence)], sequence, prompt.embeds[row, :length], torch.cat([positions[:, :length], later], 1),
            None if states is None else states[row, :length], prompt.masks, layout.blocks, runner, runner.examined,
        )  # fmt: skip
        self._kept.append(kept)
        while self.tokens > self._max_tokens:
            del self._kept[0]
        return kept

    def drop_oldest(self) -> bool:
        """Returns whether there was one."""
        return bool(self._kept) and self._kept.pop(0) is not None

    def may_have(self, ids: list[int]) -> bool:
        return any(self._is_worth(_common(own.ids, ids), ids) for own in self._kept)

    def _is_worth(self, shared: int, ids: list[int]) -> bool:
        return shared >= max(_FEWEST_TOKENS, _LEAST_SHARE * len(ids))

    def _best(self, prompt: RecordedPrompt, ids: list[int], states: bool) -> tuple[_Kept, int] | None:
        """The one that shares the most columns with `prompt`, whose last token is always left to compute."""
        self._kept[-1].runner.examine()
        self._kept = [own for own in self._kept if own.weights is self._kept[-1].runner.examined]
        candidates, counts = [], []
        positions = prompt.positions.reshape(-1, prompt.length)
        for own in self._kept:
            count = _common(own.ids, ids[:-1])
            if (
                self._is_worth(count, ids)
                and len(own.positions) == len(positions)
                and (own.states is not None or not states)
            ):
                in_prompt = min(count, len(own.embeds))
                same = ~prompt.is_image[0, :count]  # Among an answer's tokens, an image's id stands for no image.
                same[:in_prompt] = (own.embeds[:in_prompt] == prompt.embeds[0, :in_prompt]).all(1)
                same &= (own.positions[:, :count] == positions[:, :count]).all(0)
                candidates.append(own)
                counts.append(same.cumprod(0).sum())
        if not candidates:
            return None
        shared = to_host(torch.stack(counts))[0].tolist()
        best = max(reversed(range(len(shared))), key=shared.__getitem__)
        return (candidates[best], shared[best]) if self._is_worth(shared[best], ids) else None

    def resume(
        self, prompt: RecordedPrompt, ids: list[int], causal: bool, state_layer: int | None
    ) -> tuple[RecordedPrompt, Tensor, Tensor | None, int] | None:
        """Compute what is new of one `prompt`, which has no masks and no cache yet. None if too little of it is kept.

        `causal` says that the model made no mask of its own, in which a new image's tokens might see each other both
        ways. Returns the prompt on the loop's cache, its last logits, its states, and how many tokens were kept.
        """
        (layout,) = prompt.layouts
        if (
            layout.padding
            or (best := self._best(prompt, ids, state_layer is not None and layout.image_end > 0)) is None
        ):
            return None
        (kept, shared), anatomy = best, best[0].runner.anatomy
        new_image = shared < layout.image_end
        if (
            anatomy.has_two_way_prompt
            or (new_image and not causal)
            or any(shared in block[1:] for block in kept.blocks)
        ):
            return None
        masks = {
            layer: mask
            if mask.blocks is None
            else replace(mask, blocks=_cut(mask.blocks[0, :shared], len(ids), -1)[None])
            for layer, mask in kept.masks.items()
        }
        layout = replace(layout, blocks=tuple(block for block in kept.blocks if block.stop <= shared))
        prompt = replace(prompt, masks=masks, layouts=[layout])
        if Calling.of(anatomy, prompt) != kept.runner.calling:
            return None
        self._kept.sort(key=lambda own: own is kept)
        sequence = kept.sequence.fork(shared)
        (sequence.offsets,) = offsets_of(prompt)
        prompt = replace(prompt, cache=RunnerBatch(sequence.cache, [sequence], kept.runner))

        rows, layers = len(ids) - shared, (state_layer,) if state_layer is not None and new_image else ()
        rest = replace(
            layout.segment(shared, len(ids), []), predicting=range(rows - 1, rows), state_rows=range(rows * len(layers))
        )
        logits, new_states = TransformersEngine(anatomy, prompt).extend([rest], PassOptions(state_layers=layers))
        states = None
        if state_layer is not None:  # Only the image tokens' states are read.
            states = _cut(prompt.embeds[0, :0] if kept.states is None else kept.states[:shared], len(ids))[None].clone()
            if new_states is not None:
                states[0, shared:] = new_states[:, 0]
        return prompt, logits, states, shared
