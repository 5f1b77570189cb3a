"""One prompt, as the methods see it."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from uqkernels.hf.models.chat import Turn

Box = tuple[float, float, float, float]


class Question(NamedTuple):
    """One prompt. A method makes a variant of it with `_replace(images=...)` or `_replace(text=...)`.

    Attributes:
        boxes: the evidence in the first image, each as x0, y0, x1, y1 in shares of the image's size.
        turns: on the server, the whole conversation. `images` are then all of its images, and `text` is the last
            text of its last turn.
        fields: the keys of the JSON object that the answer must be. Empty for an answer in free text.
        choices: the options of a multiple-choice question, if the data set gives them. `text` lists them too.
    """

    images: Sequence[Image.Image]
    text: str
    boxes: Sequence[Box] = ()
    seed: int = 0
    turns: Sequence[Turn] = ()
    fields: Sequence[str] = ()
    choices: Sequence[str] = ()

    @classmethod
    def of(cls, turns: Sequence[Turn], seed: int) -> "Question":
        images = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
        texts = [part for part in turns[-1].parts if isinstance(part, str)]
        return cls(images, texts[-1] if texts else "", seed=seed, turns=turns)

    def conversation(self) -> list[Turn]:
        """The prompt's turns, with `images` and `text` in their places."""
        if not self.turns:
            return [Turn("user", [*self.images, self.text])]
        images = iter(self.images)
        *earlier, (role, parts) = [
            (turn.role, [part if isinstance(part, str) else next(images) for part in turn.parts]) for turn in self.turns
        ]
        if texts := [index for index, part in enumerate(parts) if isinstance(part, str)]:
            parts[texts[-1]] = self.text
        elif self.text:
            parts.append(self.text)
        return [*(Turn(*turn) for turn in earlier), Turn(role, parts)]
