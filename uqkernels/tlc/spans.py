"""Finds the tokens of each concept that a caption mentions, in the form that `ops.beam_rerank` takes."""

from collections.abc import Iterable, Sequence
from typing import Any

from uqkernels.text.alignment import Aligned, Range, align
from uqkernels.tlc.concepts import Concepts

Offsets = list[Range]


def decode(tokenizer: Any, ids: Sequence[int]) -> tuple[str, Offsets]:
    """A caption's text, without the whitespace around it, and the characters that each token stands for."""
    aligned = align(tokenizer, ids).strip()
    return aligned.text, aligned.offsets


def tokens_over(offsets: Offsets, start: int, end: int) -> range:
    """The tokens from the first to the last that covers any of the characters `start` to `end`."""
    inside = Aligned("", offsets).tokens(start, end)
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def number(spans: Iterable[range], length: int) -> list[int]:
    """For each of `length` tokens, the index of the span that it is in, or -1."""
    ids = [-1] * length
    for index, tokens in enumerate(spans):
        ids[tokens.start : tokens.stop] = [index] * len(tokens)
    return ids


def span_ids(tokenizer: Any, ids: Sequence[int], concepts: Concepts, nouns_only: bool = True) -> list[int]:
    """One beam's row of `ops.beam_rerank`'s `span_ids`: -1 outside a concept, otherwise its mention's number."""
    text, offsets = decode(tokenizer, ids)
    return number((tokens_over(offsets, m.start, m.end) for m in concepts.find(text, nouns_only)), len(ids))
