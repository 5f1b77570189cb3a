"""Any transformers captioner behind one interface: images to inputs, and a caption's text to its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from PIL import Image

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.backend import NAME
from uqkernels.hf.models import loading
from uqkernels.hf.models.defaults import CAPTION_INSTRUCTION


@dataclass(frozen=True)
class Captioner:
    """`prompt` is a chat model's instruction, Florence-2's task, or the first words of BLIP's caption."""

    loaded: loading.LoadedModel
    prompt: str | None = None

    @classmethod
    def load(cls, name: str = loading.DEFAULT_MODEL, prompt: str | None = None, **options: Any) -> "Captioner":
        """`options` are those of `loading.load`."""
        revision = options.get("revision")
        kind = loading.load_config(name, revision).model_type
        loaded = loading.load(name, attention=None if kind == "git" else NAME, **options)  # GIT refuses backends
        if not hasattr(loaded.processor, "image_processor"):  # VisionEncoderDecoder has two separate halves
            halves = SimpleNamespace(
                tokenizer=transformers.AutoTokenizer.from_pretrained(name, revision=revision),
                image_processor=transformers.AutoImageProcessor.from_pretrained(name, revision=revision),
            )
            loaded = replace(loaded, processor=halves)
        return cls(replace(loaded, skip_reasoning=True), prompt)  # a caption is too short to reason in

    @property
    def model(self) -> Any:
        return self.loaded.model

    @property
    def tokenizer(self) -> Any:
        return self.loaded.tokenizer

    @property
    def processor(self) -> Any:
        return self.loaded.processor

    @property
    def _chats(self) -> bool:
        return bool(getattr(self.loaded.processor, "chat_template", None))

    def inputs(self, images: Sequence[Image.Image]) -> Any:
        """A batch with one prompt for each image."""
        if self._chats:
            return self.loaded.prompts(
                [[image] for image in images], [self.prompt or CAPTION_INSTRUCTION] * len(images)
            )
        kind, processor = self.model.config.model_type, self.loaded.processor
        if self.loaded.system:
            raise InputError(f"a {kind} model takes no system prompt")
        pictures = [self.loaded.fit(image) for image in images]
        text = self.prompt or ("<CAPTION>" if kind == "florence2" else None)
        if kind in ("git", "vision-encoder-decoder"):
            if text:
                raise UnsupportedError(f"a {kind} model takes no prompt")
            inputs = processor.image_processor(pictures, return_tensors="pt")
        else:
            inputs = processor(images=pictures, text=text and [text] * len(images), return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def caption_ids(self, caption: str) -> list[int]:
        """`caption` as the model would have produced it, end token included."""
        if self._chats:
            return self.loaded.answer_ids(self.prompt or CAPTION_INSTRUCTION, caption)
        ids = self.tokenizer(caption.strip(), add_special_tokens=False, split_special_tokens=True).input_ids
        if not ids:
            raise InputError("the caption is empty")
        config, opener = self.model.config, self.model.generation_config.forced_bos_token_id
        ends = [config.text_config.sep_token_id] if config.model_type == "blip" else loading.end_tokens(self.model)
        return ([] if opener is None else [opener]) + ids + ends[:1]


@dataclass(frozen=True)
class MatchingHead:
    """The paper's baseline: the probability that a model's image-text matching head gives to a pair."""

    model: Any
    processor: Any

    @classmethod
    def load(
        cls, name: str, *, device: str | None = None, dtype: str | None = None, revision: str | None = None
    ) -> "MatchingHead":
        config = loading.load_config(name, revision)
        # A captioning checkpoint would load too, with a random head.
        if "BlipForImageTextRetrieval" not in (config.architectures or ()):
            raise UnsupportedError(f"{name} has no image-text matching head; a BlipForImageTextRetrieval has one")
        precision = loading.DTYPES[dtype or "float32"]
        model = transformers.BlipForImageTextRetrieval.from_pretrained(name, revision=revision, dtype=precision)
        return cls(
            model.to(loading.pick_device(device)).eval(),
            transformers.AutoProcessor.from_pretrained(name, revision=revision),
        )

    @torch.no_grad()
    def score(self, image: Image.Image, captions: Sequence[str]) -> list[float]:
        """Reads the image once."""
        model = self.model
        inputs = self.processor(images=image, text=list(captions), padding=True, return_tensors="pt")
        inputs = inputs.to(model.device, model.dtype)
        states = model.vision_model(pixel_values=inputs.pixel_values).last_hidden_state
        text = model.text_encoder(
            input_ids=inputs.input_ids,
            attention_mask=inputs.attention_mask,
            encoder_hidden_states=states.expand(len(captions), -1, -1),
        )
        return model.itm_head(text.last_hidden_state[:, 0]).float().softmax(-1)[:, 1].tolist()
