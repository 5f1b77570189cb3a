"""Answers that grow, and are taken back, each at its own pace. Going back moves no key."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from uqkernels.engine import planning
from uqkernels.engine.segments import Segment
from uqkernels.hf.passes.engine import TransformersEngine


class Prefix(NamedTuple):
    """Asks for the logits that follow the answer `tokens`, and those of the `rows - 1` steps before."""

    sequence: int
    tokens: Sequence[int]
    rows: int = 1


class Drafts:
    """A fork of each prompt that `engine` has on the loop's cache.

    Attributes:
        engine: runs other segments against these forks, which hold the tokens last given for each sequence.
    """

    def __init__(self, engine: TransformersEngine) -> None:
        cache = engine.prompt.cache
        forks = replace(cache, sequences=[own.fork() for own in cache.sequences])
        self.engine = replace(engine, prompt=replace(engine.prompt, cache=forks))
        # None where the prompt's own text has to be computed again first.
        self._held: list[list[int] | None] = [[] for _ in forks.sequences]
        self._hidden = [layout.padding for layout in engine.prompt.layouts]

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

    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[rows, V], for prefixes of different sequences, in order. Tokens that the cache holds are not fed again."""
        return self.engine.extend([self._segment(*prefix) for prefix in prefixes])[0]
