"""A model with its processor, and prompts through its chat template."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.hf.backend import NAME
from uqkernels.hf.fuse import api as fusing
from uqkernels.hf.models.chat import ChatTemplate, Turn, has_reasoning, template_variables
from uqkernels.hf.models.defaults import DEFAULT_MODEL, DTYPE_NAMES, QUANTISATIONS
from uqkernels.hf.models.placement import input_device
from uqkernels.hf.models.quantisation import bitsandbytes_config, spare_odd_widths

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPE_NAMES}


def end_tokens(model: Any) -> list[int]:
    """The tokens at which `generate` stops."""
    ids = model.generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


@dataclass(frozen=True)
class LoadedModel:
    """A model, its processor, and the settings under which its prompts are made.

    Attributes:
        resolution: "native", a longest side in pixels, or None, which is one tile for SmolVLM and otherwise native.
        system: the system prompt of a conversation that has none.
        template_args: variables for the chat template, such as `{"enable_thinking": False}`.
        skip_reasoning: end a thinking model's prompt with an empty block of reasoning. See `for_answer`.
        quantize: how `load` was told to quantise the weights. None for a checkpoint that is loaded as it is.
    """

    model: Any
    processor: Any
    resolution: int | str | None = None
    system: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    skip_reasoning: bool = False
    quantize: str | None = None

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

    def longest_side(self, images: Sequence[Image.Image]) -> int:
        """The `resolution` below which the processor would see any of `images` smaller than it does now."""
        if not self._splits_by_size:
            return max(max(self.fit(image).size) for image in images)
        return self.image_options().get("size", self.processor.image_processor.size)["longest_edge"]

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.processor, self.system, self.template_args, self.skip_reasoning)

    @property
    def template_variables(self) -> frozenset[str]:
        """The template arguments that this model reads."""
        return template_variables(self.processor)

    def with_template_args(self, arguments: Mapping[str, Any]) -> "LoadedModel":
        """A copy with these template arguments on top of its own. Those that the template never reads are dropped."""
        known = {name: value for name, value in arguments.items() if name in self.template_variables}
        return replace(self, template_args={**self.template_args, **known}) if known else self

    def for_answer(self, answer: str, ended: bool = True) -> "LoadedModel":
        """A copy with which to make both the prompt and the tokens of a given `answer`.

        A thinking model's prompt opens its reasoning. If `answer` has none, the copy closes it in the prompt, so that
        only the answer's own tokens are scored. For any other model the copy makes the same prompts.
        """
        return replace(self, skip_reasoning=not has_reasoning(answer, ended))

    def encode(self, conversations: Sequence[Sequence[Turn]]) -> Any:
        """A left-padded batch on the model's device."""
        if self.takes_a_task:
            return self._encode_tasks(conversations).to(input_device(self.model), self.model.dtype)
        texts = list(map(self.chat.prompt, conversations))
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
        return inputs.to(input_device(self.model), self.model.dtype)

    @property
    def takes_a_task(self) -> bool:
        """Whether it is an encoder-decoder with no chat template, whose question is a task such as `<OCR>`."""
        has_encoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        return has_encoder and not getattr(self.processor, "chat_template", None)

    def _encode_tasks(self, conversations: Sequence[Sequence[Turn]]) -> Any:
        """Florence-2's encoder reads the task. Donut's decoder starts with it."""
        images, texts = [], []
        for turns in conversations:
            own = [self.fit(part) for part in turns[0].parts if not isinstance(part, str)]
            if self.system or len(turns) != 1 or len(own) != 1:
                raise InputError("this model takes one image and one task, with no system prompt or earlier turns")
            images += own
            texts.append("".join(part for part in turns[0].parts if isinstance(part, str)))
        if not hasattr(self.processor, "image_processor"):
            raise UnsupportedError("this captioner takes no question: use `uqkernels caption`, or uq.generate")
        if self.model.main_input_name == "input_ids":
            return self.processor(images=images, text=texts, padding=True, return_tensors="pt")
        starts = self.tokenizer(texts, add_special_tokens=False).input_ids
        if len(set(map(len, starts))) > 1:  # its positions would count the padding
            raise UnsupportedError("this model cannot take tasks of different lengths in one batch")
        inputs = self.processor.image_processor(images, return_tensors="pt")
        inputs["decoder_input_ids"] = torch.tensor(starts)
        return inputs

    def prompts(self, images: Sequence[Sequence[Image.Image]], questions: Sequence[str]) -> Any:
        """`encode` for prompts that each have their images, then their question."""
        return self.encode([[Turn("user", [*own, text])] for own, text in zip(images, questions, strict=True)])

    def reply_ids(self, turns: Sequence[Turn], answer: str, ended: bool = True) -> list[int]:
        """`answer` as the model would have produced it after `turns`, with the turn's end token if it `ended`."""
        if self.takes_a_task:
            if not (ids := self.tokenizer(answer.strip(), add_special_tokens=False).input_ids):
                raise InputError("the answer is empty")
            opener = self.model.generation_config.forced_bos_token_id
            return [*([] if opener is None else [opener]), *ids, *end_tokens(self.model)[: int(ended)]]
        return self.chat.reply_ids(turns, answer, end_tokens(self.model), ended)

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


def _check_template_args(name: str, processor: Any, arguments: Mapping[str, Any]) -> None:
    known = template_variables(processor)
    if unknown := arguments.keys() - known:
        offered = f"it reads {', '.join(sorted(known))}" if known else "it reads none"
        raise InputError(f"the chat template of {name} has no argument {min(unknown)}: {offered}")


def stop_at_end_of_turn(loaded: LoadedModel) -> None:
    """Some checkpoints name only the end of a whole text as their end token, and would run on past their turn."""
    ends = end_tokens(loaded.model)
    if not hasattr(loaded.processor, "tokenizer"):  # a captioner that has a tokenizer for a processor
        return
    with contextlib.suppress(UQKernelsError):  # there is no chat template, or it takes no second turn
        if missing := [token for token in loaded.chat.closing_ids(ends)[-1:] if token not in ends]:
            loaded.model.generation_config.eos_token_id = [*missing, *ends]


def _weight_options(name: str, config: Any, device: str | None, dtype: str | None, quantize: str | None) -> Any:
    """The device, and the arguments of `from_pretrained` that say in what form the weights are loaded, and where."""
    for what, given, known in (("dtype", dtype, DTYPE_NAMES), ("quantize", quantize, QUANTISATIONS)):
        if given is not None and given not in known:
            raise InputError(f"{what} must be one of {', '.join(known)}, not {given!r}")
    place = pick_device(None if device == "auto" else device)
    options: dict[str, Any] = {"dtype": DTYPES[dtype] if dtype else torch.float32 if place.type == "cpu" else "auto"}
    is_quantised = getattr(config, "quantization_config", None) is not None
    if quantize and is_quantised:
        raise InputError(f"{name} is quantised already, so it cannot be quantised to {quantize}: load it as it is")
    if quantize or is_quantised or device == "auto":  # quantised weights cannot be moved once they are loaded
        if not all(map(importlib.util.find_spec, ["accelerate", *(["bitsandbytes"] if quantize else [])])):
            raise InputError(
                'quantised weights and the device "auto" need an extra: pip install ".[quantize]" in a clone'
            )
        options["device_map"] = "auto" if device == "auto" else {"": place}
    if quantize:
        computes_in = (config.dtype or torch.bfloat16) if options["dtype"] == "auto" else options["dtype"]
        options["quantization_config"] = bitsandbytes_config(quantize, computes_in)
    return place, options


def load(
    name: str = DEFAULT_MODEL,
    *,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    resolution: int | str | None = None,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    attention: str | None = NAME,
    fuse: bool = True,
) -> LoadedModel:
    """By default on a GPU if there is one, in the checkpoint's dtype there and in float32 on a CPU.

    The device "auto" spreads the layers over all the GPUs, and offloads to the host's memory those that do not fit.
    """
    config = load_config(name, revision)
    place, weights = _weight_options(name, config, device, dtype, quantize)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise UnsupportedError(f"{name} is a {config.model_type} model, which does not turn images into text")
    try:
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        _check_template_args(name, processor, template_args or {})
        model = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, attn_implementation=attention, trust_remote_code=False, **weights
        )
        spare_odd_widths(model)
    except KeyError as error:  # GIT and a few others look the backend up in a table of their own
        if error.args != (NAME,):
            raise
        raise UnsupportedError(f"{name} is a {config.model_type} model, which takes no attention backend") from None
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load {name}: {_first_line(error)}") from None
    model = model if "device_map" in weights else model.to(place)
    loaded = LoadedModel(model.eval(), processor, resolution, system, dict(template_args or {}), quantize=quantize)
    stop_at_end_of_turn(loaded)
    if fuse:
        fusing.fuse(loaded.model)
    return loaded
