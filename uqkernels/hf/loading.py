"""A model with its processor, and prompts through its chat template."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.backend import NAME

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def end_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


@dataclass(frozen=True)
class Loaded:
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

    def _plain(self, what: str, text: str) -> dict[str, str]:
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special and token.content in text:
                raise InputError(
                    f"the {what} holds {token.content}, which this model reads as a control token"
                )
        return {"type": "text", "text": text}

    def _chat(self, images: int, question: str, answer: str | None = None) -> str:
        if not getattr(self.processor, "chat_template", None):
            raise UnsupportedError(f"{self.model.name_or_path} has no chat template to put a question in")
        turns = {
            "system": [self._plain("system prompt", self.system)] if self.system else None,
            "user": [*({"type": "image"} for _ in range(images)), self._plain("question", question)],
            "assistant": None if answer is None else [self._plain("answer", answer)],
        }
        messages = [{"role": role, "content": content} for role, content in turns.items() if content]
        return self.processor.apply_chat_template(messages, add_generation_prompt=answer is None)

    def prompts(self, images: Sequence[Sequence[Image.Image]], questions: Sequence[str]) -> Any:
        """A left-padded batch on the model's device. Each prompt has its images, then its question."""
        texts = [self._chat(len(own), question) for own, question in zip(images, questions, strict=True)]
        start = self.tokenizer.bos_token
        inputs = self.processor(
            text=texts,
            images=[[self.fit(image) for image in own] for own in images] if any(images) else None,
            add_special_tokens=not (start and texts[0].startswith(start)),
            padding=True,
            padding_side="left",
            return_tensors="pt",
            **self.image_options(),
        )
        return inputs.to(self.model.device, self.model.dtype)

    def answer_ids(self, question: str, answer: str) -> list[int]:
        """`answer` as the model would have produced it after `question`, end token included."""
        if not answer.strip():
            raise InputError("the answer is empty")
        prompt, whole = (
            self.tokenizer(self._chat(0, question, text).rstrip(" "), add_special_tokens=False).input_ids
            for text in (None, answer.strip())
        )
        if whole[: len(prompt)] != prompt:
            raise UnsupportedError("this model's chat template does not put an answer right after its prompt")
        ids, ends = whole[len(prompt) :], end_tokens(self.model)
        for index, token in enumerate(ids):
            if token in ends:
                return ids[: index + 1]
        return ids + ends[:1]


def _device(name: str | None) -> torch.device:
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
) -> Loaded:
    """By default on a GPU if there is one, in the checkpoint's dtype there and in float32 on a CPU."""
    place = _device(device)
    config = load_config(name, revision)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise UnsupportedError(f"{name} is a {config.model_type} model, which does not turn images into text")
    precision = DTYPES[dtype] if dtype else torch.float32 if place.type == "cpu" else "auto"
    try:
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        model = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=precision, attn_implementation=attention, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load {name}: {_first_line(error)}") from None
    return Loaded(model.to(place).eval(), processor, resolution, system)
