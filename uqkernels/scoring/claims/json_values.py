"""How likely the model found a JSON value, with the punctuation round it taken out.

A token's own probability is not quite that. The token `.",` ends a value with a full stop, and is improbable if the
model would rather have closed the object with `."}`. So it counts with every token that starts with `."`. In the same
way the token ` "$` is weighed only against the others that start with ` "`. And that the value ends where it does is
a choice too, though no token of the value shows it: "ABC TRADING" may be wrong only because it should go on.
"""

import math
import weakref
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from uqkernels.engine import planning
from uqkernels.engine.planning import PromptLayout
from uqkernels.engine.segments import Reading
from uqkernels.scoring.claims.claim import Mention
from uqkernels.scoring.claims.signals import odds_against
from uqkernels.text.alignment import Aligned

_VOCABULARIES: weakref.WeakKeyDictionary[Any, list[tuple[str, int]]] = weakref.WeakKeyDictionary()


def _starting_with(tokenizer: Any, *prefixes: str) -> list[int]:
    """The tokens whose spelling in the vocabulary starts with any of `prefixes`."""
    if tokenizer not in _VOCABULARIES:
        _VOCABULARIES[tokenizer] = sorted(tokenizer.get_vocab().items())
    known = _VOCABULARIES[tokenizer]
    spans = (slice(bisect_left(known, (own,)), bisect_left(known, (own + "\U0010ffff",))) for own in prefixes)
    return [token for span in spans for _, token in known[span]]


class _Step(NamedTuple):
    """The choice of the answer's token number `token`. The slices are of the segment's candidates."""

    token: int
    same: slice | None = None  # the tokens that say the same of the value; None for the token alone
    among: slice | None = None  # the tokens that it is weighed against; None for all
    instead: bool = False  # the probability that none of `same` came


class JsonValues:
    """Run `segments` in any pass, and give their readings to `signals`."""

    def __init__(
        self, tokenizer: Any, prompt: PromptLayout, token_ids: Sequence[int], aligned: Aligned, fields: list[Mention]
    ) -> None:
        self._tokenizer, self._ids, self._aligned = tokenizer, token_ids, aligned
        self._candidates: list[int] = []
        self._rows: list[int] = []
        self._steps = {own: self._plan(own) for own in fields}
        whole = planning.read(prompt, token_ids[: max(self._rows, default=0) + 2], last_row=False)
        self.segments = [replace(whole, candidates=self._candidates, candidate_rows=self._rows)] if self._rows else []

    def _ask(self, index: int, *prefixes: str) -> slice | None:
        # `read` does not predict the first token, which holds part of a value only in an answer such as `["a", {...}]`.
        tokens = _starting_with(self._tokenizer, *prefixes) if index else []
        self._candidates += tokens
        self._rows += [index - 1] * len(tokens)
        return slice(len(self._rows) - len(tokens), len(self._rows)) if tokens else None

    def _plan(self, field: Mention) -> list[_Step]:
        """One step for each token of the value, and for a string or a number the last step is where it ends."""
        text, start, stop = self._aligned.text, field.start, field.stop
        start += text[start:stop] == '""'  # only an empty string's claim has its quotes
        is_string = text[start - 1] == '"'
        stop += is_string and start == field.start
        steps = []
        for index in self._aligned.tokens(start, stop):
            first, last = self._aligned.offsets[index]
            # Punctuation is ASCII, which every kind of vocabulary spells with one character for one.
            piece, lead, trail = self._tokenizer.convert_ids_to_tokens(self._ids[index]), start - first, last - stop
            closes = trail > 0 or (is_string and trail == 0 and piece.endswith('"'))
            same = self._ask(index, piece[: len(piece) - trail]) if closes else None
            steps.append(_Step(index, same, self._ask(index, piece[:lead]) if is_string and lead > 0 else None))
        if not is_string and text[stop - 1].isdigit() and self._aligned.offsets[steps[-1].token][1] == stop:
            after = steps[-1].token + 1
            steps.append(_Step(after, self._ask(after, *"0123456789."), instead=True))
        return steps

    def signals(self, readings: Sequence[Reading], logprob: Sequence[float]) -> dict[Mention, dict[str, float]]:
        """`logprob` has the log-probability of each of the answer's tokens."""
        candidates = readings[0].candidate_logprob.cpu().double() if readings else None

        def total(tokens: slice | None, default: float) -> float:
            return default if tokens is None or candidates is None else float(candidates[tokens].logsumexp(0))

        found = {}
        for field, steps in self._steps.items():
            chosen = []
            for step in steps:
                own = total(step.same, -math.inf if step.instead else logprob[step.token])
                # The token that did come is one of the others, which bounds what rounding can do to their sum.
                own = math.log(max(-math.expm1(own), math.exp(logprob[step.token]), 1e-300)) if step.instead else own
                chosen.append(own - total(step.among, 0.0))
            found[field] = {
                "value_surprise": odds_against(sum(chosen)),
                "weakest_token": odds_against(min(chosen)),
                "ending": odds_against(chosen[-1]),
            }
        return found
