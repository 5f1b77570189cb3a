"""From a caption's characters to its sub-word tokens."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from uqkernels.tlc.concepts import Concepts

Offsets = list[tuple[int, int]]


def decode(tokenizer: Any, ids: Sequence[int]) -> tuple[str, Offsets]:
    """The text, and the characters that each token stands for.

    Encoding the text again would not do: a model may spell a word in other tokens than its tokenizer would.
    """
    prefixes = [
        tokenizer.decode(list(ids[: count + 1]), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for count in range(len(ids))
    ]
    raw = prefixes[-1] if prefixes else ""
    text, lead = raw.strip(), len(raw) - len(raw.lstrip())
    offsets, start = [], 0
    for prefix in prefixes:
        whole = max(start, len(os.path.commonprefix([prefix, raw])))  # noqa: RUF071 (text, not paths)
        # A token that ends inside a character shares it with the next.
        end = whole + 1 if prefix.endswith("\ufffd") and not raw.startswith(prefix) else whole
        offsets.append((min(max(start - lead, 0), len(text)), min(max(end - lead, 0), len(text))))
        start = whole
    return text, offsets


def tokens_over(offsets: Offsets, start: int, end: int) -> range:
    """The tokens that hold any of the characters `start` to `end`."""
    inside = [index for index, (first, stop) in enumerate(offsets) if max(first, start) < min(stop, end)]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def number(spans: Iterable[range], length: int) -> list[int]:
    ids = [-1] * length
    for index, tokens in enumerate(spans):
        ids[tokens.start : tokens.stop] = [index] * len(tokens)
    return ids


def span_ids(tokenizer: Any, ids: Sequence[int], concepts: Concepts) -> list[int]:
    """One beam's row of `ops.beam_rerank`'s `span_ids`: -1 outside a concept, otherwise its mention's number."""
    text, offsets = decode(tokenizer, ids)
    return number((tokens_over(offsets, m.start, m.end) for m in concepts.find(text)), len(ids))
