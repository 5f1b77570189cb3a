r"""Follows one answer through llguidance's grammar, and lets it use all of JSON's escapes.

llguidance takes neither `\/` nor, in the versions that vLLM allows, `\u00fc`. A model that means one would be forced
into another character. So the grammar is shown the character itself, and an escape is held back until it is whole.
"""

import copy
import functools
import json
import re
from collections.abc import Callable, Iterator

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.scoring.fields.shape import first_line

_PARTS = {b"hex": b"[0-9a-fA-F]", b"high": b"[dD][89abAB]", b"low": b"[dD][c-fC-F]"}  # the last two make a pair
_ESCAPE = re.compile(
    rb"""\\(?: (?P<whole> / | u(?!%(high)s|%(low)s)%(hex)s{4} | u%(high)s%(hex)s{2}\\u%(low)s%(hex)s{2} )
             | (?P<begun> (?: u%(hex)s{0,3} | u%(high)s%(hex)s{2}(?:\\(?:u%(hex)s{0,3})?)? )?\Z )
             | (?P<broken> u ) | . )"""
    % _PARTS,
    re.VERBOSE,
)
# Whole escapes. A begun one may go on if the rest of one of these completes it in a way that the grammar takes.
_EXAMPLES = (rb"\\", b'\\"', rb"\n", rb"\u0000", rb"\u00e4", rb"\u4444", rb"\ud83d\ude00", rb"\/")
_MOST_OWN_CHARACTERS = 512  # of a grammar's keys and choices that are tried as escapes too
_MOST_TRIED = 64  # of the tokens that could go on with an escape, the likeliest first


class Vocabulary:
    """llguidance's tokenizer, and which of its tokens bear on an escape."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer, self.decode_bytes = tokenizer, tokenizer.decode_bytes
        ids = range(tokenizer.vocab_size)
        self.pieces = [b"" if tokenizer.is_special_token(id) else tokenizer.decode_bytes([id]) for id in ids]
        self.opening = [id for id in ids if re.search(rb"\\([u/]|\Z)", self.pieces[id])]
        self.after_backslash = self._starting_with(rb'["\\/bfnrtu]')
        self.within_escape = self._starting_with(rb"[0-9a-fA-F\\u]")
        self.quotes = self._starting_with(b'"')
        self.space = tokenizer.tokenize_bytes(b" ")[-1:]

    def _starting_with(self, pattern: bytes) -> Tensor:
        starts = re.compile(pattern).match
        return torch.tensor([id for id, piece in enumerate(self.pieces) if starts(piece)], dtype=torch.long)

    def spelling(self, text: bytes) -> list[int] | None:
        tokens = self.tokenizer.tokenize_bytes(text) if text else []
        return tokens if b"".join(self.pieces[id] for id in tokens) == text else None


class Matcher:
    """Its `text` is the JSON so far."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary, self._matcher = vocabulary, LLMatcher(vocabulary.tokenizer, grammar, log_level=0)
        self.text, self._begun = b"", b""
        own = list(dict.fromkeys(re.findall(r"[^\0-\x7f]", grammar)))[:_MOST_OWN_CHARACTERS]
        self._examples = [*_EXAMPLES, *(json.dumps(character)[1:-1].encode() for character in own)]
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = first_line(self._matcher.get_error())
            raise InputError(f"this model cannot write the JSON that was asked for: {reason}")

    def copy(self) -> "Matcher":
        (other := copy.copy(self))._matcher = self._matcher.deep_copy()
        return other

    def _unescaped(self, text: bytes) -> tuple[bytes, bytes] | None:
        """What the grammar is shown of `text`, and the escape that it has begun at its end. None if one is broken."""
        shown, at = b"", 0
        for found in _ESCAPE.finditer(text):
            if found["broken"]:
                return None
            if found["begun"] is not None:
                return shown + text[at : found.start()], found[0]
            if found["whole"] and (character := json.loads(b'"%s"' % found[0])) >= " " and character != "\x7f":
                plain = json.dumps(character, ensure_ascii=False)[1:-1].encode()
                plain = plain if self._vocabulary.spelling(plain) else b"x"  # the escape may be its only spelling
                shown, at = shown + text[at : found.start()] + plain, found.end()
        return shown + text[at:], b""

    def _takes(self, text: bytes) -> bool:
        if (found := self._unescaped(text)) is None:
            return False
        shown, begun = found
        tokens = self._vocabulary.spelling(shown)
        if tokens is None or self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        rests = (whole[len(begun) :] for whole in self._examples if len(whole) > len(begun))
        return not begun or any(self._takes(text + rest) for rest in rests)

    def _going_on(self, scores: Tensor) -> Iterator[int]:
        """The tokens that may follow a begun escape. Each is tried by itself, so the unlikely ones are left out."""
        own = self._vocabulary
        candidates = own.after_backslash if self._begun == b"\\" else own.within_escape
        candidates, found = candidates[candidates < len(scores)], False
        for tried, token in enumerate(candidates[scores[candidates].argsort(descending=True)].tolist()):
            if found and tried >= _MOST_TRIED:
                return
            if self._takes(self._begun + own.pieces[token]):
                found = True
                yield token

    def allowed(self, size: int, scores: Callable[[], Tensor]) -> Tensor:
        """bool [size]. A model may have more logits than its tokenizer has tokens, or fewer.

        `scores` fetches them from the device, which is needed only inside an escape.
        """
        own = self._vocabulary
        allowed = torch.zeros(size, dtype=torch.bool)
        if self._begun:
            allowed[list(self._going_on(scores()))] = True
            return allowed
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[:size]
        self._check()
        allowed[: len(bias)] = bias != 0
        takes = functools.cache(self._takes)
        for token in (token for token in own.opening if token < size):
            allowed[token] = takes(own.pieces[token].partition(b"\\")[0] + b"\\") and takes(own.pieces[token])
        # A lone space is how a model starts a number. Where a quote must follow, that leads it to a token such
        # as `");`, which ruins the value. So it has to take the space together with the quote, if it can.
        if self._matcher.compute_ff_bytes().startswith(b' "') and allowed.sum() > allowed[own.space].sum():
            allowed[own.space] = False
        return allowed

    def consume(self, token: int) -> None:
        """`token` must be one that `allowed` gave."""
        piece = self._vocabulary.pieces[token]
        self.text += piece
        if not self._begun and b"\\" not in piece:
            self._matcher.consume_token(token)
            return
        shown, self._begun = self._unescaped(self._begun + piece) or (b"", b"")
        self._matcher.consume_tokens(self._vocabulary.spelling(shown) or [])
