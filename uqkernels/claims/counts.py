"""How likely the model found a count that it spelled out, beside the other counts that it could have given.

The probability of "two" in "there are two cats" is low mostly because the model might have said "some" or "a pair
of". That is doubt about wording. Weighed against "one", "three" and the rest, what is left is doubt about the count.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from uqkernels.claims.mentions import Mention
from uqkernels.claims.signals import odds_against
from uqkernels.passes import planning
from uqkernels.passes.planning import PromptLayout
from uqkernels.passes.segments import Reading, Segment
from uqkernels.text import Aligned

_COUNTS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")


def _rivals(tokenizer: Any, token: int, word: str) -> list[int]:
    """`token`, if it spells the whole count `word`, and then the other counts with its spacing and letter case."""
    piece = tokenizer.convert_ids_to_tokens(token)
    if word.lower() not in _COUNTS or not piece.endswith(word):
        return []
    others = (count.capitalize() if word[0].isupper() else count for count in _COUNTS if count != word.lower())
    pieces = [piece.removesuffix(word) + other for other in others]
    known = zip(pieces, tokenizer.convert_tokens_to_ids(pieces), strict=True)
    return [token, *(id_ for one, id_ in known if id_ is not None and tokenizer.convert_ids_to_tokens(id_) == one)]


def _asking(prompt: PromptLayout, ids: Sequence[int], asked: list[tuple[int, list[int]]], cached: bool) -> Segment:
    """The rows that predict each of the `asked` tokens, which are in order."""
    first, last = asked[0][0], asked[-1][0]
    if cached and first:
        segment = planning.resume(prompt, ids, range(first - 1, last))
    else:  # from the prompt's last row, which predicts the first token
        segment = prompt.segment(prompt.length - 1, prompt.length, ids[:last])
    return replace(
        segment,
        predicting=range(len(segment) - (last - first + 1), len(segment)),
        targets=ids[first : last + 1],
        candidates=[token for _, rivals in asked for token in rivals],
        candidate_rows=[index - first for index, rivals in asked for _ in rivals],
    )


class Counts:
    """Run `segments` in any pass, and give their readings to `signals`."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: PromptLayout,
        ids: Sequence[int],
        aligned: Aligned,
        numbers: list[Mention],
        cached: bool,
    ) -> None:
        self._rivals: dict[Mention, tuple[int, list[int]]] = {}  # the index of the count's token, and its rivals
        for number in numbers:
            index = aligned.tokens(number.start, number.stop)[-1]
            if len(rivals := _rivals(tokenizer, ids[index], aligned.text[number.start : number.stop])) > 1:
                self._rivals[number] = (index, rivals)
        asked = list(self._rivals.values())
        # With the answer in the cache, each count takes one row. Otherwise the answer is read once for them all.
        cached = cached and not prompt.recurrent
        groups = [[one] for one in asked] if cached else [asked]
        self.segments = [_asking(prompt, ids, group, cached) for group in groups if group]

    def signals(self, readings: Sequence[Reading]) -> dict[Mention, dict[str, float]]:
        if not readings:
            return {}
        together = torch.cat([reading.candidate_logprob for reading in readings]).cpu()
        apart = together.split([len(rivals) for _, rivals in self._rivals.values()])
        return {
            number: {"count_surprise": odds_against(float(own.log_softmax(0)[0]))}
            for number, own in zip(self._rivals, apart, strict=True)
        }
