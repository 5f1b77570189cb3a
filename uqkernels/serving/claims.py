"""An answer's claims as a client gets them: placed in the very text that it has, and as doubts on JSON fields."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from rapidfuzz.distance import Levenshtein

from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims import signals
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.claims.doubt import DoubtWeights
from uqkernels.scoring.parts import Part
from uqkernels.text.alignment import REASONING


def _edits(old: str, new: str) -> Iterator[tuple[str, int, int, int, int]]:
    """The opcodes that turn `old` into `new`. Words are matched first, since a letter would match in any other word."""
    words = [re.findall(r"\w+|\W", own) for own in (old, new)]
    old_at, new_at = (list(accumulate(map(len, own), initial=0)) for own in words)
    done = new_done = 0
    for start, new_start, size in Levenshtein.opcodes(*words).as_matching_blocks():
        between = Levenshtein.opcodes(old[done : old_at[start]], new[new_done : new_at[new_start]])
        for kind, first, last, new_first, new_last in between.as_list():
            yield kind, done + first, done + last, new_done + new_first, new_done + new_last
        done, new_done = old_at[start + size], new_at[new_start + size]
        yield "equal", old_at[start], done, new_at[new_start], new_done


def _places(text: str, content: str) -> tuple[Sequence[int], Sequence[int]]:
    """Where in `content` a span starts, and where it stops, for each offset into `text`."""
    if (trimmed := content.rstrip()).endswith(text):  # anything before it is white space, or an echo of the prompt
        return (same := range(len(trimmed) - len(text), len(trimmed) + 1)), same
    lead = len(content) - len(content.lstrip())
    starts, stops = [lead] * (len(text) + 1), [lead] * (len(text) + 1)
    # Where an engine has split the reasoning off, the same words in the reasoning must not be taken for the content.
    skipped = len(text) - len(content.strip()) if text.endswith(content.strip()) else 0
    for kind, first, last, new_first, new_last in _edits(text[skipped:], content.strip()):
        first, last = first + skipped, last + skipped
        if kind == "insert":  # characters that the tokenizer dropped or merged count with the claims on both sides
            stops[first] = lead + new_last
        for at in range(first + 1, last + 1):
            starts[at] = stops[at] = lead + min(new_first + at - first, new_last)
    return starts, stops


def in_content(answer: Answer, content: str) -> Answer:
    """`answer` with `content` as its text, and its claims moved to match.

    The two are nearly the same. `Answer.text` has no white space around it and keeps a thinking model's markers, which
    `content` may lack. If `content` was given as text, the tokenizer may also have normalised it.
    """
    assert answer.text is not None and answer.claims is not None
    starts, stops = _places(answer.text, content)
    spans = ((own, starts[own.start], stops[own.stop]) for own in answer.claims)
    claims = [replace(own, text=content[start:stop], start=start, stop=stop) for own, start, stop in spans]
    thinking = answer.thinking and (REASONING[1] in content or not claims)  # the reasoning may have been split off
    return replace(answer, text=content, claims=claims, thinking=thinking)


def field_claim(answer: Answer, path: str, part: Part, weights: DoubtWeights) -> Claim:
    """The claim for a value that `Parts.fields` found.

    A few values are no claim of the answer: the items of a bare array, and a value that a stop string ran into. Their
    doubt comes from their tokens alone.
    """
    if (own := answer.fields.get(path)) is not None and own.text == part.text:
        return own
    values = signals.TokenValues(*(getattr(answer, f"token_{name}") for name in signals.TokenValues._fields))
    found = signals.from_tokens(values, part.tokens)
    return weights.judge(Claim(part.text, part.start, part.stop, 0.0, False, "field", path, found, [], []))
