"""Where a text makes a claim, and the claim with its doubt."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["object", "attribute", "relation", "absence", "number", "quote", "word", "answer", "field"]


@dataclass(frozen=True)
class Mention:
    """The characters `start` to `stop` of an answer make a claim.

    Attributes:
        name: as for `Claim`.
        topic: mentions of one kind and one topic say the same thing. Empty if the mention has no repeats.
        about: the thing that a property or a count is said of, as in the text. For an absence, the
            question to which a "yes" would refute it.
        beside: the other properties that are listed with it, as "white" is in "a black and white cat".
    """

    start: int
    stop: int
    kind: Kind
    name: str = ""
    topic: str = ""
    about: str = ""
    beside: tuple[str, ...] = ()


@dataclass(frozen=True)
class Claim:
    """A piece of an answer that the image can bear out: the characters `Answer.text[start:stop]`.

    Attributes:
        doubt: from 0 to 1, higher being more likely wrong.
        doubtful: whether a person should look at it.
        kind: an "object", an "attribute" such as a colour, a "relation" (an action), the "absence" of an
            object, a "number", a "quote" of text in the image, a "word" of a language that we cannot parse, a short
            "answer", or a "field" of a JSON answer.
        name: an object's name in the singular, a property with its object ("yellow taxi"), or a field's path. Empty
            for a number, a quote or an answer.
        signals: what the doubt is made from, by name. `docs/claims.md` defines each.
        tokens: the indices of the answer's tokens that spell it.
        image_attention: where it looks, as a weight for each image token in sequence order.
        image: which of the prompt's images it points to, counting from 0. None if it points to none.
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
    image: int | None = None

    def to_json(self, attention: bool = False) -> dict[str, Any]:
        """`image_attention` is long, so it is left out unless asked for."""
        return {name: value for name, value in vars(self).items() if attention or name != "image_attention"}
