"""One question of a data set."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from uqkernels.files.hashing import digest
from uqkernels.files.images import LAST_PAGE, Pages, file_hash, picture_hash, read_pages
from uqkernels.scoring.fields.shape import Shape
from uqkernels.text.wording import CHOICE_INSTRUCTION, LETTERS

if TYPE_CHECKING:
    from uqkernels.baselines import Question

Box = tuple[float, float, float, float]  # x0, y0, x1, y1


@dataclass(frozen=True)
class Item:
    """A question with its images and true answers. It is plain data, so that it can be sent to another process.

    Attributes:
        images: paths, or encoded files.
        answers: the accepted answers. With `choices`, each is one of them.
        lists_choices: whether `question` already shows the lettered choices.
        boxes: x0, y0, x1, y1 in the first image, in its pixels or in those of `frame` (width, height).
        answer, correct: an answer to score in place of the model's own, and its label.
        columns: the row's other short fields, which `eval --by` groups on.
        match: how this item's data set compares answers, where it has a rule of its own.
        error: why the row could not be read. Such an item is recorded and not scored.
        fields: the fields to ask for, each with its true value or None. `question` may then be empty.
        pages: the pages to show of each document. None means all.
        needs_judge: its data set's references are meant for a judge, and not for matching.
        record: its data set, subset and split, and its position there, by which to find embedded images again.
    """

    id: str | int
    images: tuple[Path | bytes, ...] = ()
    question: str = ""
    answers: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    lists_choices: bool = False
    boxes: tuple[Box, ...] = ()
    frame: tuple[float, float] | None = None
    answer: str | None = None
    correct: bool | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    match: str = "exact"
    error: str | None = None
    fields: dict[str, str | None] = field(default_factory=dict)
    pages: Pages | None = None
    needs_judge: bool = False
    record: tuple[str, str | None, str | None, int] | None = field(default=None, compare=False)

    def fingerprint(self) -> str:
        """A hash that results store, to notice a changed item on resuming. Moving the images' folder keeps it."""
        images = [x.name if isinstance(x, Path) else x for x in self.images]
        asked = (self.question, self.choices, self.answers, self.boxes, self.answer, self.correct)
        return digest(self.id, *images, *asked, *self.fields.items())[:16]

    def files_hash(self, as_older_releases: bool = False) -> str:
        """A hash of the image files and the choice of pages. It spares a resumed run from decoding every image."""
        pages = self.pages and tuple(range(own.start, min(own.stop, LAST_PAGE + 1)) for own in self.pages)
        return digest(*map(file_hash if as_older_releases else picture_hash, self.images), pages)[:16]

    def read_images(self) -> list[Image.Image]:
        return [page for source in self.images for page in read_pages(source, pages=self.pages)]

    def prompt(self, instruction: str | None = None) -> str:
        """The question, its lettered choices if any, and then `instruction` or a request for the choice's letter."""
        options = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False)]
        last = CHOICE_INSTRUCTION if options else instruction
        question = Shape.of(list(self.fields)).question(self.question) if self.fields else self.question
        lines = [question, *([] if self.lists_choices else options), *([last] if last else [])]
        return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")  # pasted text has them, and a model reads them badly

    def load(self, instruction: str | None = None, seed: int = 0) -> "Question":
        """Read the images, and return what the model is asked."""
        from uqkernels.baselines import Question

        images = self.read_images()
        scale = (self.frame or images[0].size) * 2 if self.boxes else ()
        clipped = ([min(max(x / side, 0.0), 1.0) for x, side in zip(box, scale, strict=True)] for box in self.boxes)
        boxes = [(x0, y0, x1, y1) for x0, y0, x1, y1 in clipped if x0 < x1 and y0 < y1]
        # The item's own seed, so that its samples do not depend on its batch.
        own_seed = int(digest(seed, self.fingerprint())[:12], 16)
        return Question(
            images, self.prompt(instruction), boxes, own_seed, fields=tuple(self.fields), choices=self.choices
        )
