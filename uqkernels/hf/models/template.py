"""Putting another question after the images of a cached prompt, in the words of the model's own chat template."""

import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from uqkernels.errors import UnsupportedError, UQKernelsError
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.models.chat import control_tokens
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.text.alignment import REASONING

_PLACEHOLDER = "QUESTION"
_NO_REASONING = f"\n{REASONING[1]}\n\n"  # closes the reasoning that a prompt has opened


@dataclass(frozen=True)
class QuestionTemplate:
    """What a prompt holds after its last image token: `before`, the question, and `after`, which opens the reply.

    `other_endings` are what `after` is when a thinking model's reasoning is on, or when it is off.
    """

    tokenizer: Any
    image_token: int
    before: str
    after: str
    other_endings: tuple[str, ...] = ()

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
        # A thinking model would start to reason, where we need its answer.
        closing = _NO_REASONING if self.after.rstrip().endswith(REASONING[0]) else ""
        return self.before + question + self.after + closing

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
    def _openings(self) -> dict[str, tuple[tuple[int, ...], int]]:
        return {}

    def opening(self, word: str) -> tuple[tuple[int, ...], int]:
        """Any tokens of white space that a reply which starts with `word` opens with, and the token after them."""
        if word not in self._openings:  # the words come from short, fixed lists
            reply = self.reply(word)
            lead = tuple(itertools.takewhile(lambda token: not self.tokenizer.decode([token]).strip(), reply[:-1]))
            self._openings[word] = lead, reply[len(lead)]
        return self._openings[word]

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
        endings = [x + y for x in (self.after, *self.other_endings) for y in ("", _NO_REASONING)]
        after = max(filter(text.endswith, endings), key=len, default=self.after)
        question = text.removeprefix(self.before).removesuffix(after)
        if len(self.before + question + after) != len(text) or not question.strip():
            return None
        several_turns = self._without_control_tokens(question) != question or after.strip() in question
        return None if several_turns else question.strip()


def _decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of all of `ids` but the first, which is there to get the spacing right."""
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    return tokenizer.decode(ids, **options)[len(tokenizer.decode(ids[:1], **options)) :]


def _read_template(anatomy: Anatomy, loaded: LoadedModel) -> QuestionTemplate | None:
    """Processors add tokens round an image that the template does not show, so one real prompt is made and read."""
    try:
        prompt = loaded.prompts([[Image.new("RGB", (112, 112))]], [_PLACEHOLDER])
    except UQKernelsError:
        return None
    ids = prompt["input_ids"][0].tolist()
    last = max((index for index, token in enumerate(ids) if token in anatomy.image_tokens), default=None)
    if last is None:
        return None
    before, found, after = _decode(loaded.tokenizer, ids[last:]).partition(_PLACEHOLDER)
    return QuestionTemplate(loaded.tokenizer, ids[last], before, after) if found else None


def _probe(anatomy: Anatomy, processor: Any) -> QuestionTemplate | None:
    """Our own questions want a direct answer, so they are asked with thinking turned off."""
    loaded = LoadedModel(anatomy.model, processor)
    direct = _read_template(anatomy, loaded.with_template_args({"enable_thinking": False}))
    if direct is None or "enable_thinking" not in loaded.template_variables:
        return direct
    thinking = _read_template(anatomy, loaded.with_template_args({"enable_thinking": True}))
    return direct if thinking is None else replace(direct, other_endings=(thinking.after,))


_KNOWN: weakref.WeakKeyDictionary[Any, tuple[Any, QuestionTemplate | None]] = weakref.WeakKeyDictionary()


def question_template(anatomy: Anatomy, processor: Any) -> QuestionTemplate | None:
    """None for a bare tokenizer, and where there is no chat template or it puts the question before the image."""
    if not hasattr(processor, "image_processor") or anatomy.has_encoder:
        return None
    key = (repr(getattr(processor, "chat_template", None)), anatomy.image_tokens)
    if _KNOWN.get(processor, (None,))[0] != key:
        _KNOWN[processor] = (key, _probe(anatomy, processor))
    return _KNOWN[processor][1]


def require_questions(loaded: LoadedModel, what: str, anatomy: Anatomy | None = None) -> None:
    """Refuses a model that cannot be asked other questions about a cached image."""
    anatomy = anatomy or examine(loaded.model)
    if anatomy.recurrent or question_template(anatomy, loaded.processor) is None:
        raise UnsupportedError(
            f"{what} needs a model without recurrent layers, whose chat template puts the question after the image"
        )
