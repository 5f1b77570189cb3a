"""An answer whose claims are to be tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uqkernels.engine.planning import PromptLayout
from uqkernels.scoring.claims.claim import Mention
from uqkernels.text.alignment import Aligned


@dataclass(frozen=True)
class Subject:
    """An answer, its prompt and its claims' places.

    Attributes:
        cached: the cache holds the answer's tokens after the prompt's.
        tokenizer: without one, no word is weighed against its rivals, and a field's signals include its punctuation.
        question: what the prompt asks after its last image, if that is one question.
        foreign: somebody else wrote the answer.
        image_columns, image_numbers: for each image token, its column in the prompt and the number of its image.
    """

    prompt: PromptLayout
    token_ids: Sequence[int]
    aligned: Aligned
    mentions: Sequence[Mention]
    cached: bool
    tokenizer: Any = None
    question: str | None = None
    foreign: bool = False
    image_columns: Sequence[int] = ()
    image_numbers: Sequence[int] = ()
