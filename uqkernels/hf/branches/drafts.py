"""A cache in which each prompt's answer grows, and is taken back, at its own pace.

`generate()` keeps a batch in step, so one answer cannot go back to rewrite a sentence while the others go on. Here a
decode step is a side pass with one segment for each answer, whose keys are then stored. Going back moves no key.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.hf.backend import Call
from uqkernels.hf.engine import head
from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.engine.inputs import decoder_inputs
from uqkernels.hf.engine.linear import few_row_products
from uqkernels.hf.engine.tap import PassTap
from uqkernels.passes import planning
from uqkernels.passes.packing import PackedSegments
from uqkernels.passes.segments import PassOptions, Segment


class Prefix(NamedTuple):
    """Asks for the logits that follow the answer `tokens`, and those of the `rows - 1` steps before."""

    sequence: int
    tokens: Sequence[int]
    rows: int = 1


class _StoringTap(PassTap):
    def attend(self, call: Call) -> Tensor:
        out, packed = super().attend(call), self._packed
        layer = self._prompt.cache.layers[call.layer]
        for stored, new in ((layer.keys, call.k), (layer.values, call.v)):
            stored[packed.row_sequence.to(stored.device), :, packed.row_column.to(stored.device)] = new[0].transpose(
                0, 1
            )
        return out


class DraftCache:
    """A copy of the prompts' keys and values, with room for `steps` tokens after each.

    Attributes:
        engine: runs other segments against this cache, which holds the tokens last given for each sequence.
    """

    def __init__(self, engine: TransformersEngine, steps: int) -> None:
        prompt, layers = engine.prompt, {}
        for layer in engine.anatomy.attention_layers:
            keys, values = (F.pad(x, (0, 0, 0, steps)) for x in prompt.cached(layer, prompt.length)[:2])
            layers[layer] = SimpleNamespace(keys=keys, values=values)
        self.engine = replace(engine, prompt=replace(prompt, cache=SimpleNamespace(layers=layers), evicted={}))
        # None where the prompt's own text has to be computed again first.
        self._held: list[list[int] | None] = [[] for _ in prompt.layouts]
        self._hidden = [layout.padding for layout in prompt.layouts]

    def hide(self, sequence: int, columns: Collection[int]) -> None:
        """Hide some of a prompt's image tokens from all the text after the image, as VAUQ's cached replay does."""
        self._hidden[sequence] = self._hidden[sequence].union(columns)
        self._held[sequence] = None

    def _segment(self, sequence: int, tokens: Sequence[int], rows: int) -> Segment:
        layout, held = self.engine.prompt.layouts[sequence], self._held[sequence]
        self._held[sequence] = list(tokens)
        valid = layout.image_end if held is None else layout.length + len(os.path.commonprefix([held, list(tokens)]))  # noqa: RUF071
        first = min(valid, layout.length + len(tokens) - rows)
        if first < layout.length:
            segment = layout.segment(first, layout.length, tokens, self._hidden[sequence])
        else:
            segment = planning.resume(layout, tokens, range(first - layout.length, len(tokens)))
        return replace(segment, hidden=self._hidden[sequence], predicting=range(len(segment) - rows, len(segment)))

    def hold(self, prefixes: Sequence[Prefix]) -> None:
        """Make sure that the cache holds these tokens, for segments that `engine` runs after them."""
        held = (self._held[prefix.sequence] for prefix in prefixes)
        missing = [
            prefix
            for prefix, own in zip(prefixes, held, strict=True)
            if own is None or own[: len(prefix.tokens)] != list(prefix.tokens)
        ]
        if missing:
            self.logits(missing)

    @torch.no_grad()
    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[rows, V], for prefixes of different sequences, in order. Tokens that the cache holds are not fed again."""
        anatomy, prompt = self.engine.anatomy, self.engine.prompt
        packed = PackedSegments([self._segment(*prefix) for prefix in prefixes], prompt.embeds.device)
        inputs = decoder_inputs(anatomy, prompt, packed)
        with few_row_products(anatomy.decoder) as products:
            tap = _StoringTap(anatomy, prompt, packed, PassOptions(), inputs, products)
            return head.all_logits(anatomy, packed, tap)
