"""A model with its processor, and prompts through its chat template."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.backend import NAME
from uqkernels.hf.models.defaults import DEFAULT_MODEL, DTYPE_NAMES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPE_NAMES}
_TEXT_OF = {"system": "system prompt", "user": "question", "assistant": "answer"}


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | Image.Image]


def end_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the special tokens, which must not come from a user's or a model's text."""
    tokens = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


@dataclass(frozen=True)
class LoadedModel:
    """`resolution` is "native", a longest side in pixels, or None: one tile for SmolVLM, otherwise native."""

    model: Any
    processor: Any
    resolution: int | str | None = None
    system: str | None = None

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @property
    def _splits_by_size(self) -> bool:
        """Idefics3 and SmolVLM scale every image to a set size, and tile that."""
        return hasattr(self.processor.image_processor, "max_image_size")

    def image_options(self) -> dict[str, Any]:
        """What the processor is told about images."""
        if not self._splits_by_size or self.resolution == "native":
            return {}
        if self.resolution is None:
            return {"do_image_splitting": False}
        return {"do_image_splitting": True, "size": {"longest_edge": self.resolution}}

    def fit(self, image: Image.Image) -> Image.Image:
        """The image as the processor gets it."""
        side = self.resolution
        if isinstance(side, int) and not self._splits_by_size and max(image.size) > side:
            return ImageOps.contain(image, (side, side))
        return image

    @functools.cached_property
    def _control_token(self) -> re.Pattern[str]:
        return control_tokens(self.tokenizer)

    def _message(self, role: str, parts: Sequence[str | Image.Image]) -> dict[str, Any]:
        # Joined, as the template will join them.
        if found := self._control_token.search("".join(part for part in parts if isinstance(part, str))):
            raise InputError(f"the {_TEXT_OF[role]} holds {found[0]}, which this model reads as a control token")
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        return {"role": role, "content": content}

    def _render(self, turns: Sequence[Turn], open_answer: bool = True) -> str:
        if not getattr(self.processor, "chat_template", None):
            raise UnsupportedError(f"{self.model.name_or_path} has no chat template to put a question in")
        if self.system and turns[0].role != "system":
            turns = [Turn("system", [self.system]), *turns]
        messages = [self._message(*turn) for turn in turns]
        try:
            return self.processor.apply_chat_template(messages, add_generation_prompt=open_answer)
        except jinja2.TemplateError as error:
            raise InputError(f"this model's chat template refuses the conversation: {error}") from None

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> Any:
        """A left-padded batch on the model's device."""
        texts = list(map(self._render, conversations))
        images = [
            [self.fit(part) for turn in turns for part in turn.parts if not isinstance(part, str)]
            for turns in conversations
        ]
        start = self.tokenizer.bos_token
        inputs = self.processor(
            text=texts,
            images=images if any(images) else None,
            add_special_tokens=not (start and texts[0].startswith(start)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
            **self.image_options(),
        )
        return inputs.to(self.model.device, self.model.dtype)

    def prompts(self, images: Sequence[Sequence[Image.Image]], questions: Sequence[str]) -> Any:
        """`encode` for prompts that each have their images, then their question."""
        return self.encode([[Turn("user", [*own, text])] for own, text in zip(images, questions, strict=True)])

    def reply_ids(self, turns: Sequence[Turn], answer: str, ended: bool = True) -> list[int]:
        """`answer` as the model would have produced it after `turns`, with its end token if it `ended`."""
        if not answer.strip():
            raise InputError("the answer is empty")
        texts = (self._render(turns), self._render([*turns, Turn("assistant", [answer.strip()])], open_answer=False))
        prompt, whole = (self.tokenizer(text.rstrip(" "), add_special_tokens=False).input_ids for text in texts)
        if whole[: len(prompt)] != prompt:
            raise UnsupportedError("this model's chat template does not put an answer right after its prompt")
        ids, ends = whole[len(prompt) :], end_tokens(self.model)
        count = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        return ids[:count] + ((ids[count : count + 1] or ends[:1]) if ended else [])

    def answer_ids(self, question: str, answer: str) -> list[int]:
        return self.reply_ids([Turn("user", [question])], answer)


def pick_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name}: {_first_line(error)}") from None
    return device


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def load_config(name: str, revision: str | None = None) -> Any:
    """The model's configuration, which is enough to refuse most mistakes before the weights arrive."""
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        where = "folder" if os.path.isdir(name) else "name"
        raise InputError(f"cannot load a model from the {where} {name}: {_first_line(error)}") from None


def load(
    name: str = DEFAULT_MODEL,
    *,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    resolution: int | str | None = None,
    system: str | None = None,
    attention: str | None = NAME,
) -> LoadedModel:
    """By default on a GPU if there is one, in the checkpoint's dtype there and in float32 on a CPU."""
    place = pick_device(device)
    config = load_config(name, revision)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise UnsupportedError(f"{name} is a {config.model_type} model, which does not turn images into text")
    precision = DTYPES[dtype] if dtype else torch.float32 if place.type == "cpu" else "auto"
    try:
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        model = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=precision, attn_implementation=attention, trust_remote_code=False
        )
    except KeyError as error:  # GIT and a few others look the backend up in a table of their own
        if error.args != (NAME,):
            raise
        raise UnsupportedError(f"{name} is a {config.model_type} model, which takes no attention backend") from None
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load {name}: {_first_line(error)}") from None
    return LoadedModel(model.to(place).eval(), processor, resolution, system)
