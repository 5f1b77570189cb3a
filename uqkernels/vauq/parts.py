"""Scores for parts of an answer, from its per-token values and with no further pass."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from uqkernels.errors import InputError
from uqkernels.text import align, words
from uqkernels.vauq import formula
from uqkernels.vauq.answer import Answer

_MAX_JSON_DEPTH = 64
_SEPARATORS = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class Part:
    """`text` is `Parts.text[start:stop]`. The scores are means over `tokens`, indices into the answer."""

    text: str
    start: int
    stop: int
    tokens: list[int]
    vauq: float
    entropy: float
    masked_entropy: float
    image_information: float
    logprob: float  # summed over `tokens`


def _leaves(text: str, at: int, path: str, depth: int) -> Iterator[tuple[str, int, int]]:
    """Path, start and stop of each leaf of the valid JSON value at `at`."""
    if depth > _MAX_JSON_DEPTH:
        raise InputError(f"the answer's JSON is nested more than {_MAX_JSON_DEPTH} deep")
    decode = json.JSONDecoder().raw_decode
    value, stop = decode(text, at)
    if not (isinstance(value, dict | list) and value):
        quoted = isinstance(value, str) and value != ""
        yield path, at + quoted, stop - quoted
        return

    def skip(position: int) -> int:
        return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]

    at, index = skip(at + 1), 0
    while at < stop - 1:
        step = f"[{index}]"
        if isinstance(value, dict):
            key, at = decode(text, at)
            plain = re.fullmatch(r"[^.\[\]]+", key)
            step, at = (f".{key}" if path else key) if plain else f"[{json.dumps(key)}]", skip(at)
        yield from _leaves(text, at, path + step, depth + 1)
        at, index = skip(decode(text, at)[1]), index + 1


class Parts:
    """An answer's text, and the scores of any part of it.

    Every part uses the core of the whole answer. A token counts in each part that it overlaps.

    Args:
        answer: from `generate`, `score` or `observe`.
        tokenizer: the model's tokenizer or processor.
        reasoning: the markers around a thinking model's reasoning. They stay in `text`.
    """

    def __init__(self, answer: Answer, tokenizer: Any, *, reasoning: tuple[str, str] = ("<think>", "</think>")) -> None:
        self._answer, self._reasoning = answer, reasoning
        self._aligned = align(tokenizer, answer.token_ids, keep=reasoning)
        self.text: str = self._aligned.text

    def span(self, start: int, stop: int) -> Part:
        """The characters `text[start:stop]`."""
        if not 0 <= start < stop <= len(self.text):
            raise InputError(f"{start}:{stop} is not a span of the answer's {len(self.text)} characters")
        tokens = self._aligned.tokens(start, stop)
        answer = self._answer
        entropy, masked, logprob = (
            [values[index] for index in tokens]
            for values in (answer.token_entropy, answer.token_masked_entropy, answer.token_logprob)
        )
        assert answer.config.alpha is not None
        own = formula.scores(entropy, masked, answer.config.alpha)
        return Part(self.text[start:stop], start, stop, tokens, **own, logprob=sum(logprob))

    def words(self) -> list[Part]:
        """Each word or number, without the punctuation around it."""
        return [self.span(*word) for word in words(self.text)]

    def final(self, *, thinking: bool = False) -> Part:
        """What follows the reasoning; the whole text if there was none.

        Pass `thinking=True` where the prompt opens the reasoning, so that an answer that never left it is
        refused too.
        """
        opening, closing = self._reasoning
        _, closed, rest = self.text.rpartition(closing)
        if opening in rest or (thinking and not closed):
            raise InputError("the answer was cut off during its reasoning")
        if not rest.strip():
            raise InputError("the answer has no text after its reasoning" if closed else "the answer has no text")
        start = len(self.text) - len(rest.lstrip())
        return self.span(start, start + len(rest.strip()))

    def fields(self) -> dict[str, Part]:
        """Each value of the JSON in the final answer, by path (`total`, `items[0].price`), without its quotes.

        The JSON may stand in a code fence or after a sentence.
        """
        final = self.final()
        text, at = self.text, final.start
        fence = text.find("```", at)
        at = fence if fence >= 0 and not final.text.startswith(("{", "[")) else at
        opening = re.compile(r'\{|\[\s*(?:[-"\d{\[\]]|true|false|null)').search(text, at)
        try:
            if opening is None:
                raise json.JSONDecodeError("no object or array", text, at)
            leaves = _leaves(text, opening.start(), "", 0)
            return {path: self.span(start, stop) for path, start, stop in leaves}
        except json.JSONDecodeError as error:
            cause = "was cut off before its JSON ended" if self._answer.truncated else "is not valid JSON"
            raise InputError(f"the answer {cause}: {error}") from None
        except RecursionError:
            raise InputError(f"the answer's JSON is nested more than {_MAX_JSON_DEPTH} deep") from None
