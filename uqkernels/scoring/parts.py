"""Scores for a word, a JSON value or any other part of an answer. They need no further pass of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from uqkernels.errors import InputError
from uqkernels.scoring import formula
from uqkernels.scoring.answer import Answer
from uqkernels.text.alignment import REASONING, align, final_start, words
from uqkernels.text.json_leaves import find_leaves
from uqkernels.text.tagged_leaves import find_tagged


@dataclass(frozen=True)
class Part:
    """The characters `Parts.text[start:stop]` of an answer, and their scores.

    `tokens` are the indices of the answer's tokens that spell them. The four scores come from the mean entropies of
    those tokens, as an `Answer`'s come from all of its tokens. `image_attention` is the mean of that of the claims that
    the part overlaps, for `uq.heatmap`. It is empty if there are none.
    """

    text: str
    start: int
    stop: int
    tokens: list[int]
    vauq: float
    entropy: float
    masked_entropy: float
    image_information: float
    logprob: float  # summed over `tokens`
    image_attention: Sequence[float] = field(default=(), repr=False)


class Parts:
    """An answer's text, and the scores of any part of it.

    The masked entropies are those of the whole answer's core: a part has no core of its own. A token counts in each
    part that it overlaps.

    Args:
        answer: from `generate`, `score` or `observe`.
        tokenizer: the model's tokenizer or processor.
        reasoning: the markers around a thinking model's reasoning. They stay in `text`.
    """

    def __init__(self, answer: Answer, tokenizer: Any, *, reasoning: tuple[str, str] = REASONING) -> None:
        self._answer, self._reasoning = answer, reasoning
        aligned = align(tokenizer, answer.token_ids, keep=reasoning)
        # An answer that has its text has it stripped, and its claims' offsets must serve here too.
        self._aligned = aligned if answer.text is None else aligned.strip()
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
        spelled = set(tokens)
        maps = [claim.image_attention for claim in answer.claims or () if not spelled.isdisjoint(claim.tokens)]
        attention = tuple(sum(weights) / len(maps) for weights in zip(*maps, strict=True))
        return Part(self.text[start:stop], start, stop, tokens, **own, logprob=sum(logprob), image_attention=attention)

    def words(self) -> list[Part]:
        """Each word or number by Unicode's rules, without the punctuation around it."""
        return [self.span(*word) for word in words(self.text)]

    def final(self, *, thinking: bool = False) -> Part:
        """What follows the reasoning, or the whole text if there was none.

        An answer that was cut off during its reasoning is refused. If the prompt itself opened the reasoning, that
        cannot be told from the answer's text: `Answer.thinking` says so, or else pass `thinking=True`.
        """
        first = final_start(self.text, thinking or self._answer.thinking, self._reasoning)
        if first is None:
            raise InputError("the answer was cut off during its reasoning")
        if not (rest := self.text[first:]).strip():
            raise InputError("the answer has no text after its reasoning" if first else "the answer has no text")
        start = len(self.text) - len(rest.lstrip())
        return self.span(start, start + len(rest.strip()))

    def fields(self, *, thinking: bool = False) -> dict[str, Part]:
        """Each value of the JSON in the final answer, by path (`total`, `items[0].price`), without its quotes.

        The JSON may stand in a code fence or among prose. Several objects count as the items of one array
        (`[0].total`, `[1].total`). An answer that was cut off gives the values that were complete by then.
        Donut's tags, such as `<s_total>`, count as JSON. `thinking` is as for `final`.
        """
        may_be_cut_off = self._answer.truncated is not False  # None: the answer was given, so we cannot know
        start = self.final(thinking=thinking).start
        leaves = find_tagged(self.text, start) or find_leaves(self.text, start, may_be_cut_off)
        return {leaf.path: self.span(leaf.start, leaf.stop) for leaf in leaves}
