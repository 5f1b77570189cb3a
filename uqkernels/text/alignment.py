"""Which characters each token stands for, and where words and sentences begin and end.

Every offset is an index into a Python string. Tokens are aligned by decoding them, because a model may spell a
text with other tokens than its tokenizer would choose. This module imports neither torch nor transformers.
"""

import os
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from uqkernels.text.tagged_leaves import TAG

Range = tuple[int, int]  # start and stop, as in a slice
REASONING = ("<think>", "</think>")  # the markers around a thinking model's reasoning
# As other models write them.
_OTHER_MARKERS = re.compile(r"(?i:</?(?:think|thinking|thought|reasoning)>)|\[/?THINK\]|◁/?think▷")

_BROKEN = "\ufffd"  # what a tokenizer writes for bytes that are not, or not yet, a whole character
_JOINERS = frozenset("-\u2010\u2011'\u2019.")


class TextStream:
    """Decodes an answer while it is generated: `add` each token, then call `finish`.

    Only the newest few tokens are decoded again at each step, so the time is linear in the answer's length (an
    unbroken run of invalid bytes is decoded as a whole). `tokenizers.decoders.DecodeStream` works the same way, but
    it hides the text of a token that ends inside a character, which offsets and stop strings need, and it raises on
    some invalid bytes that a model can generate.

    Args:
        tokenizer: a transformers tokenizer, or a processor that has one.
        keep: special tokens that stay in the text, such as `"</think>"`. The others are left out.
    """

    def __init__(self, tokenizer: Any, keep: Collection[str] = ()) -> None:
        self._tokenizer, self._keep = getattr(tokenizer, "tokenizer", tokenizer), keep
        # A token's spacing depends on the one before it, so the last settled tokens are decoded with the new ones.
        self._settled: list[int] = []
        self._settled_length = 0
        self._pending: list[int] = []
        self._pending_text = ""
        self._returned = 0  # how much of the pending text `add` has returned

    def add(self, token: int) -> str:
        """Returns the characters that `token` completes, which may be none."""
        if self._is_silent(token):
            return ""
        whole = self._push(token).rstrip(_BROKEN)
        new, self._returned = whole[self._returned :], max(self._returned, len(whole))
        if whole and whole == self._pending_text:
            self._settle()
        return new

    def finish(self) -> str:
        """Returns what was held back: U+FFFD if the answer ends inside a character, and otherwise nothing."""
        return self._pending_text[self._returned :]

    def _decode(self, ids: list[int], skip_special: bool = False) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def _is_silent(self, token: int) -> bool:
        """Whether this is a special token that is left out of the text. Donut's tags, which hold its fields, stay."""
        if self._decode([token], skip_special=True):
            return False
        return (text := self._decode([token])) not in ("", *self._keep) and not TAG.fullmatch(text)

    def _push(self, token: int) -> str:
        """Returns the text of all the tokens since the last `_settle`."""
        self._pending.append(token)
        self._pending_text = self._decode(self._settled + self._pending)[self._settled_length :]
        return self._pending_text

    def _settle(self) -> None:
        """Marks a point where both a token and a character end."""
        self._settled, self._settled_length = self._pending, len(self._decode(self._pending))
        self._pending, self._pending_text, self._returned = [], "", 0


@dataclass(frozen=True)
class Aligned:
    """A decoded text. Token i stands for the characters `text[slice(*offsets[i])]`.

    The tokens that spell one character between them all cover it. A token that adds no text has an empty range.
    """

    text: str
    offsets: list[Range]

    @cached_property
    def _reach(self) -> list[int]:
        return list(accumulate((stop for _, stop in self.offsets), max))

    def tokens(self, start: int, stop: int) -> list[int]:
        """The indices of the tokens that cover any of the characters `text[start:stop]`."""
        near = range(bisect_right(self._reach, start), bisect_left(self.offsets, (stop,)))
        return [index for index in near if max(self.offsets[index][0], start) < min(self.offsets[index][1], stop)]

    def drop_end(self, count: int) -> "Aligned":
        """The same without its last `count` characters."""
        end = max(len(self.text) - count, 0)
        return Aligned(self.text[:end], [(min(start, end), min(stop, end)) for start, stop in self.offsets])

    def strip(self) -> "Aligned":
        """The same without leading and trailing whitespace."""
        text, lead = self.text.strip(), len(self.text) - len(self.text.lstrip())

        def shifted(offset: int) -> int:
            return min(max(offset - lead, 0), len(text))

        return Aligned(text, [(shifted(start), shifted(stop)) for start, stop in self.offsets])


def align(tokenizer: Any, ids: Iterable[int], keep: Collection[str] = ()) -> Aligned:
    """Decodes `ids` and finds each token's characters. `tokenizer` and `keep` are as for `TextStream`."""
    stream, ids = TextStream(tokenizer, keep), [int(token) for token in ids]
    silent = set(filter(stream._is_silent, set(ids)))
    text = stream._decode([token for token in ids if token not in silent])
    offsets, settled, start = [], 0, 0
    for token in ids:
        if token in silent:
            offsets.append((start, start))
            continue
        pending = stream._push(token)
        agreed = len(os.path.commonprefix([pending, text[settled : settled + len(pending)]]))  # noqa: RUF071
        stop, whole = max(start, settled + agreed), agreed == len(pending)
        offsets.append((start, stop if whole else min(stop + 1, len(text))))  # it shares a character with the next
        start = stop
        if pending and whole and not pending.endswith(_BROKEN):
            stream._settle()
            settled = stop
    return Aligned(text, offsets)


def final_start(text: str, thinking: bool = False, reasoning: tuple[str, str] = REASONING) -> int | None:
    """Where the answer proper starts, after any reasoning. None if the text ends inside the reasoning.

    `thinking` says that the prompt opened the reasoning, so that the text starts inside it.
    """
    opening, closing = reasoning
    _, closed, rest = text.rpartition(closing)
    return None if opening in rest or (thinking and not closed) else len(text) - len(rest)


def final_text(text: str, thinking: bool = False) -> str:
    """What follows any reasoning, without space around it. It is empty if the reasoning was cut off."""
    text = _OTHER_MARKERS.sub(lambda found: REASONING["/" in found[0]], text)
    return "" if (start := final_start(text, thinking)) is None else text[start:].strip()


def opens_reasoning(tokenizer: Any, prompt_ids: Sequence[int]) -> bool:
    """Whether a prompt ends with `<think>`, as some chat templates have it, so that the answer starts as reasoning."""
    return align(tokenizer, prompt_ids[-16:], keep=REASONING).text.rstrip().endswith(REASONING[0])


def _segments(breaker: str, text: str, locale: str) -> Iterator[Range]:
    from icu4py import breakers  # here, since `make gpu-check` runs where only the model libraries are installed

    # ICU's own offsets count UTF-16 units, so add up the segments' lengths instead. It refuses lone surrogates.
    pieces = getattr(breakers, breaker)(re.sub("[\ud800-\udfff]", _BROKEN, text), locale)
    return pairwise(accumulate(map(len, pieces), initial=0))


def words(text: str) -> list[Range]:
    """The words and numbers of `text` by Unicode's rules, without the punctuation around them.

    Chinese, Japanese and Thai are split with ICU's dictionaries. "well-known", "it's" and "3.50" are one word each.
    """
    found: list[Range] = []
    # Unicode lets a colon stand inside a word, for Swedish abbreviations. "Name:Ann" is far more common in answers.
    for start, stop in _segments("WordBreaker", text.replace(":", " "), ""):
        if not any(map(str.isalnum, text[start:stop])):
            continue
        joined = found and found[-1][1] == start - 1 and text[start - 1] in _JOINERS
        if joined and "W" not in map(unicodedata.east_asian_width, (text[start - 2], text[start])):
            start = found.pop()[0]
        found.append((start, stop))
    return found


def sentences(text: str) -> list[Range]:
    """The sentences of `text` by Unicode's rules, without the whitespace around them.

    A line break ends a sentence. A common English abbreviation ("Mr.") does not, nor does a list item's number.
    """
    found: list[Range] = []
    numbered = False
    for start, stop in _segments("SentenceBreaker", text, "en@ss=standard"):
        piece = text[start:stop]
        if piece.strip():
            first = found.pop()[0] if numbered else stop - len(piece.lstrip())
            found.append((first, start + len(piece.rstrip())))
        numbered = re.fullmatch(r"\s*\d+\. +", piece) is not None
    return found
