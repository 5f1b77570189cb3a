"""Words that could stand in each other's place. A word is judged by its odds among its rivals alone.

That "yellow" is improbable after "a" says little, since the model might have named no colour. That it is less probable
than "red" says that the model sees another colour.
"""

from collections.abc import Collection
from typing import NamedTuple


class Group(NamedTuple):
    """Each sense is a few words that mean much the same. `question` is one that a property or a count answers."""

    name: str
    senses: tuple[tuple[str, ...], ...]
    question: str

    def sides(self, word: str, beside: Collection[str] = ()) -> tuple[list[str], list[str]]:
        """The words that agree with `word`, and those against it. The senses of the words `beside` it are neither."""
        own = next(sense for sense in self.senses if word in sense)
        return list(own), [rival for x in self.senses if x is not own and set(beside).isdisjoint(x) for rival in x]


def _group(name: str, senses: str, question: str = "") -> Group:
    parsed = tuple(tuple(sense.split()) for sense in senses.split(","))
    return Group(name, parsed, question or f"Is the {{}} {' or '.join(sense[0] for sense in parsed)}?")


COLOUR = _group(
    "colour",
    "white cream, black, gray grey silver, brown tan beige, red maroon, orange, yellow gold golden, green, "
    "blue navy teal turquoise, purple violet, pink",
    "What color is the {}?",
)
COUNT = _group(
    "count",
    "zero 0, one 1, two 2, three 3, four 4, five 5, six 6, seven 7, eight 8, nine 9, ten, eleven, twelve",
    "How many {} are in the image? Answer with a number.",
)
MATERIAL = _group(
    "material",
    "wooden wood, metal metallic steel iron, plastic, glass, brick, stone concrete marble, paper cardboard, leather, "
    "ceramic porcelain, fabric cloth",
    "What is the {} made of?",
)
PROPERTIES = (
    COLOUR,
    MATERIAL,
    _group("size", "large big huge giant larger, small little tiny smaller"),
    _group("length", "long tall, short"),
    _group("age", "young new modern younger, old elderly older vintage antique"),
    _group("sex", "male, female"),
    _group("opening", "open, closed shut"),
    _group("filling", "empty deserted, full crowded busy"),
    _group("wetness", "wet, dry"),
    _group("cleanness", "clean tidy neat, dirty messy cluttered dusty"),
    _group("light", "bright, dark dim"),
    _group("weather", "sunny clear, cloudy overcast rainy foggy"),
    _group("shape", "round circular oval, square rectangular, triangular", "What shape is the {}?"),
    _group("pattern", "striped, plaid checkered, spotted dotted, floral, plain", "What pattern is on the {}?"),
    _group("mood", "happy smiling, sad angry"),
    _group("place", "urban, rural"),
)
# Places (on, under, beside) have no group: their odds were hardly better with the image than without it.
ACTIONS = (
    _group(
        "posture",
        "sitting seated sits sit, standing stands stand, lying laying lies lays sleeping sleeps, walking walks walk, "
        "running runs run, flying flies fly, jumping jumps, swimming swims, eating eats grazing grazes",
    ),
    _group(
        "handling",
        "holding holds carrying carries, wearing wears, riding rides, throwing throws, cutting cuts, pulling pulls",
    ),
)
_GROUPS = {word: group for group in (COUNT, *PROPERTIES, *ACTIONS) for sense in group.senses for word in sense}


def group_of(word: str) -> Group | None:
    return _GROUPS.get(word.casefold())
