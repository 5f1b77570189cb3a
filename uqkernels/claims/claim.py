"""A claim with its doubt."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["object", "number", "quote", "word", "answer", "field"]


@dataclass(frozen=True)
class Claim:
    """A piece of an answer that the image can bear out: the characters `Answer.text[start:stop]`.

    Attributes:
        doubt: from 0 to 1, higher being more likely wrong.
        doubtful: whether a person should look at it.
        kind: an "object", a "number", a "quote" of text in the image, a "word" of a language that we cannot check,
            a whole short "answer", or a "field" of a JSON answer.
        name: an object's name in the singular, or a field's path. Empty for a number, a quote or an answer.
        signals: what the doubt is made from, by name. `docs/claims.md` defines each.
        tokens: the indices of the answer's tokens that spell it.
        image_attention: where it looks, as a weight for each image token in sequence order.
    """

    text: str
    start: int
    stop: int
    doubt: float
    doubtful: bool
    kind: Kind
    name: str
    signals: dict[str, float] = field(repr=False)
    tokens: list[int] = field(repr=False)
    image_attention: list[float] = field(repr=False)

    def to_json(self, attention: bool = False) -> dict[str, Any]:
        """`image_attention` is long, so it is left out unless asked for."""
        return {name: value for name, value in vars(self).items() if attention or name != "image_attention"}
