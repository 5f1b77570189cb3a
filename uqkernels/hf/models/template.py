"""Putting another question after the images of a cached prompt, in the words of the model's own chat template."""

import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from uqkernels.errors import UQKernelsError
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.loading import LoadedModel, control_tokens
from uqkernels.text import REASONING

_PLACEHOLDER = "QUESTION"


@dataclass(frozen=True)
class QuestionTemplate:
    """What a prompt holds after its last image token: `before`, the question, and `after`, which opens the reply."""

    tokenizer: Any
    image_token: int
    before: str
    after: str

    def _encode(self, text: str) -> list[int]:
        # After the image token, since some tokenizers put a space in front of the first word of a text.
        image = self.tokenizer.convert_ids_to_tokens(self.image_token)
        ids = self.tokenizer(image + text, add_special_tokens=False).input_ids
        return ids[ids.index(self.image_token) + 1 :]

    @functools.cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        return control_tokens(self.tokenizer)

    def _without_control_tokens(self, text: str) -> str:
        return self._control_tokens.sub(" ", text)

    def _prompt(self, question: str) -> str:
        question = self._without_control_tokens(question)  # it may quote the model's own text
        opening, closing = REASONING
        # A thinking model would start to reason, where we need its answer.
        return (
            self.before + question + self.after + (f"\n{closing}\n\n" if self.after.rstrip().endswith(opening) else "")
        )

    def ask(self, question: str) -> list[int]:
        """The tokens that follow the last image token, up to where the reply begins."""
        return self._encode(self._prompt(question))

    def reply(self, text: str) -> list[int]:
        """`text` as the first tokens of a reply. It gets a space in front, unless the template ends in white space."""
        prompt, text = self._prompt(_PLACEHOLDER), self._without_control_tokens(text)
        asked, whole = self._encode(prompt), self._encode(prompt + ("" if prompt[-1:].isspace() else " ") + text)
        same = next((index for index, token in enumerate(asked) if whole[index : index + 1] != [token]), len(asked))
        return whole[same:]

    @functools.cached_property
    def yes_and_no(self) -> tuple[list[int], list[int], list[int]]:
        """Any tokens of white space that a reply opens with, then those that can start a yes, and those of a no."""
        replies = [self.reply(word) for word in ("Yes", "yes", "No", "no")]
        lead = list(itertools.takewhile(lambda token: not self.tokenizer.decode([token]).strip(), replies[0]))
        firsts = [reply[len(lead)] if reply[: len(lead)] == lead else reply[0] for reply in replies]
        return lead, firsts[:2], firsts[2:]

    def question_in(self, after_image: Sequence[int]) -> str | None:
        """The question in a prompt's tokens after its last image. None if they hold something else, such as a chat."""
        text = _decode(self.tokenizer, [self.image_token, *after_image])
        question = text.removeprefix(self.before).removesuffix(self.after)
        if len(self.before + question + self.after) != len(text) or not question.strip():
            return None
        several_turns = self._without_control_tokens(question) != question or self.after.strip() in question
        return None if several_turns else question.strip()


def _decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of all of `ids` but the first, which is there to get the spacing right."""
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    return tokenizer.decode(ids, **options)[len(tokenizer.decode(ids[:1], **options)) :]


def _probe(anatomy: Anatomy, processor: Any) -> QuestionTemplate | None:
    """Processors add tokens round an image that the template does not show, so one real prompt is made and read."""
    try:
        prompt = LoadedModel(anatomy.model, processor).prompts([[Image.new("RGB", (112, 112))]], [_PLACEHOLDER])
    except UQKernelsError:
        return None
    ids = prompt["input_ids"][0].tolist()
    last = max((index for index, token in enumerate(ids) if token in anatomy.image_tokens), default=None)
    if last is None:
        return None
    before, found, after = _decode(processor.tokenizer, ids[last:]).partition(_PLACEHOLDER)
    return QuestionTemplate(processor.tokenizer, ids[last], before, after) if found else None


_KNOWN: weakref.WeakKeyDictionary[Any, tuple[Any, QuestionTemplate | None]] = weakref.WeakKeyDictionary()


def question_template(anatomy: Anatomy, processor: Any) -> QuestionTemplate | None:
    """None for a bare tokenizer, and where there is no chat template or it puts the question before the image."""
    if not hasattr(processor, "image_processor"):
        return None
    key = (repr(getattr(processor, "chat_template", None)), anatomy.image_tokens)
    if _KNOWN.get(processor, (None,))[0] != key:
        _KNOWN[processor] = (key, _probe(anatomy, processor))
    return _KNOWN[processor][1]
