"""Finds the JSON in a model's text, and where each of its values stands.

    >>> find_leaves('From page [1]: {"total": "9.50"}')
    [Leaf(path='total', start=26, stop=30, value='9.50')]

A leaf is a string, a number, true, false, null, or an empty object or array. The standard library decodes those. The
walk through objects and arrays is ours, because `json` gives no offsets and nothing at all for a text that was cut off.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uqkernels.errors import InputError

MAX_DEPTH = 64

_FENCE = "```"
_OPENING = re.compile(_FENCE + r'|\{|\[(?=\s*(?:[-"\d{\[\]]|true|false|null))')
_BRACKET_OR_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]', re.DOTALL)
_SPACE = re.compile(r"[ \t\n\r]*")
# What a text may end with in the middle of a value. Any number may have had more digits.
_UNFINISHED = re.compile(r'"(?:[^"\\\n]|\\.)*\\?|-?\d*\.?\d*(?:[eE][+-]?\d*)?|t|tr|tru|f|fa|fal|fals|n|nu|nul')
_DECODER = json.JSONDecoder()


class Leaf(NamedTuple):
    """`text[start:stop]` spells `value`. A string's quotes are left out, unless it is empty."""

    path: str  # `total`, `items[0].price`, or `Order No.`
    start: int
    stop: int
    value: Any


class _CutOff(Exception):
    """The text ends where valid JSON would go on."""


def path_of(steps: tuple[str | int, ...], quoted: bool = False) -> str:
    """With `quoted`, a key that holds a dot or a bracket is written as `["a.b"]`."""
    plain = re.compile(r"[^.\[\]]+" if quoted else r"(?s).+").fullmatch
    parts = (f".{step}" if isinstance(step, str) and plain(step) else f"[{json.dumps(step)}]" for step in steps)
    return "".join(parts).removeprefix(".")


@dataclass
class _Candidate:
    """A bracketed piece of the text, which may be the answer's JSON, a reference such as "[1]", or neither."""

    text: str
    start: int
    fenced: bool
    stop: int = 0
    leaves: list[tuple[tuple[str | int, ...], int, int, Any]] = field(default_factory=list)  # as Leaf, by steps
    has_key: bool = False
    problem: Exception | None = None

    def __post_init__(self) -> None:
        try:
            self.stop = self._value(self.start, ())
        except _CutOff as cut:
            self.stop, self.problem = len(self.text), cut
        except ValueError as error:
            self.stop, self.problem = self._closing_bracket(), error

    def _next(self, at: int, allowed: str = "") -> int:
        """The position of the next character that is not a space, which must be in `allowed` if that is given."""
        at = _SPACE.match(self.text, at).end()  # type: ignore[union-attr]
        if at == len(self.text):
            raise _CutOff
        if allowed and self.text[at] not in allowed:
            raise json.JSONDecodeError("Expecting " + " or ".join(map(repr, allowed)), self.text, at)
        return at

    def _scalar(self, at: int) -> tuple[Any, int]:
        if _UNFINISHED.fullmatch(self.text, at):
            raise _CutOff
        return _DECODER.raw_decode(self.text, at)

    def _value(self, start: int, steps: tuple[str | int, ...]) -> int:
        """Records the leaves of the value at `start`, and returns where it stops."""
        text = self.text
        if len(steps) > MAX_DEPTH:
            raise RecursionError
        if text[start] not in "{[":
            value, stop = self._scalar(start)
            quoted = isinstance(value, str) and value != ""
            self.leaves.append((steps, start + quoted, stop - quoted, value))
            return stop
        closing, at, index = "}" if text[start] == "{" else "]", self._next(start + 1), 0
        if text[at] == closing:
            self.leaves.append((steps, start, at + 1, {} if closing == "}" else []))
            return at + 1
        while True:
            step: str | int = index
            if closing == "}":
                at, self.has_key = self._next(at, '"'), True
                step, at = self._scalar(at)
                at = self._next(self._next(at, ":") + 1)
            at = self._next(self._value(at, (*steps, step)), "," + closing)
            if text[at] == closing:
                return at + 1
            at, index = self._next(at + 1), index + 1

    def _closing_bracket(self) -> int:
        """Where invalid JSON stops, so that a valid piece inside it is not taken for the whole."""
        depth = 0
        for token in _BRACKET_OR_STRING.finditer(self.text, self.start):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if depth == 0:
                return token.end()
        return len(self.text)

    def rank(self, alone: bool) -> int:
        """2 for what has keys, 1 for other JSON, 0 for prose. `alone`: the text has nothing else."""
        own = self.text[self.start : self.stop]
        if self.has_key:
            return 2
        is_reference = re.fullmatch(r"\[\d+\]", own) and not (alone or self.fenced)
        is_placeholder = own[0] == "{" and isinstance(self.problem, ValueError) and ":" not in own  # "{name}"
        return 0 if is_reference or is_placeholder else 1


def _answer_candidates(text: str, start: int) -> list[_Candidate]:
    """The candidates that make up the answer: those of the best rank, within code fences if any is."""
    whole, fenced, at = text[start:].strip(), False, start
    ranked: list[tuple[tuple[bool, int], _Candidate]] = []
    while opening := _OPENING.search(text, at):
        if opening[0] == _FENCE:
            fenced, at = not fenced, opening.end()
            continue
        candidate = _Candidate(text, opening.start(), fenced)
        at = candidate.stop
        if rank := candidate.rank(alone=text[candidate.start : at] == whole):
            ranked.append(((fenced and not whole.startswith("{"), rank), candidate))
    best = max((rank for rank, _ in ranked), default=None)
    return [candidate for rank, candidate in ranked if rank == best]


def find_leaves(text: str, start: int = 0, truncated: bool = False) -> list[Leaf]:
    """The leaves of the JSON in `text[start:]`, in order, with offsets into `text`.

    The JSON may stand among prose. If there are code fences with JSON, only those count, unless the text begins with
    an object. Objects win over arrays that hold none, and "[1]" in a sentence is a reference. Several values all
    count, as the items of one array: `{"a": 1} {"a": 2}` gives `[0].a` and `[1].a`.

    With `truncated`, the text may end inside its JSON. The leaves that were complete by then are returned.

    Raises:
        InputError: if the text has no JSON, its JSON is invalid, or it was cut off before any leaf was complete.
    """
    try:
        candidates = _answer_candidates(text, start)
    except RecursionError:
        raise InputError(f"the answer's JSON is nested more than {MAX_DEPTH} deep") from None
    leaves = []
    for number, candidate in enumerate(candidates):
        if isinstance(candidate.problem, ValueError):
            raise InputError(f"the answer is not valid JSON: {candidate.problem}")
        if candidate.problem is not None and not truncated:
            raise InputError("the answer is not valid JSON: it ends before its JSON does")
        prefix = (number,) if len(candidates) > 1 else ()
        leaves += [((*prefix, *steps), rest) for steps, *rest in candidate.leaves]
    if not leaves and candidates:
        raise InputError("the answer was cut off before any value of its JSON ended")
    if not leaves:
        raise InputError("the answer is not valid JSON: it has no object or array")
    # The key "a.b" is quoted only where the key "b" inside "a" would have the same path.
    meanings = Counter(map(path_of, {steps for steps, _ in leaves}))
    return [Leaf(path_of(steps, meanings[path_of(steps)] > 1), *rest) for steps, rest in leaves]
