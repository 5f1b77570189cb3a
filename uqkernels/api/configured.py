"""`uq.load`: a model with the settings and the prompts that the commands would give it."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from uqkernels.api import generating as api
from uqkernels.errors import InputError
from uqkernels.files.images import as_shown, read_pages
from uqkernels.hf.models import loading
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.defaults import ANSWER_TOKENS, DESCRIPTION_INSTRUCTION, SHORT_ANSWER_TOKENS
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.scaling import FittedPrompt, encode_for_answer
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration, as_calibration
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.fields.shape import Shape, document_resolution
from uqkernels.scoring.foreign import Checker
from uqkernels.scoring.plan import calibrated_config
from uqkernels.scoring.second_look import look_again, require_second_look
from uqkernels.tlc.config import DESCRIPTION_TOKENS, TLCConfig
from uqkernels.tlc.describing import describe
from uqkernels.tlc.results import Description

_Photo = Image.Image | str | os.PathLike[str] | bytes


def _pages(images: _Photo | Sequence[_Photo]) -> list[Image.Image]:
    pages = []
    for image in images if isinstance(images, list | tuple) else [images]:
        if not isinstance(image, Image.Image | str | os.PathLike | bytes):
            raise InputError(f"an image must be a path, a file's bytes or a Pillow image, not {type(image).__name__}")
        pages += [as_shown(image)] if isinstance(image, Image.Image) else read_pages(image)
    return pages


class ConfiguredModel:
    """What `load` returns.

    Attributes:
        model, processor: transformers' own objects, for the other calls of this package.
        calibration: the one that `load` was given, or None.
    """

    def __init__(self, loaded: LoadedModel, calibration: Calibration | None) -> None:
        self._loaded, self.model, self.processor = loaded, loaded.model, loaded.processor
        self.calibration = calibration

    def _turns(self, images: _Photo | Sequence[_Photo], question: str) -> list[Turn]:
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"the question must be some text, not {question!r}")
        instruction = self.calibration and self.calibration.settings["instruction"]
        return [Turn("user", [*_pages(images), f"{question}\n{instruction}" if instruction else question])]

    def inputs(self, images: _Photo | Sequence[_Photo], question: str) -> Any:
        """The model's inputs for one question about one or more images, on the model's device."""
        return _encode(self._loaded, self._turns(images, question), SHORT_ANSWER_TOKENS).inputs

    def ask(
        self,
        images: _Photo | Sequence[_Photo],
        question: str | None = None,
        *,
        answer: str | None = None,
        fields: Sequence[str] | None = None,
        schema: Mapping[str, Any] | None = None,
        config: VAUQConfig | None = None,
        second_look: bool = False,
        **generate_kwargs: Any,
    ) -> Answer:
        """What `uqkernels ask` gives: a greedy answer of up to 1,024 tokens, with its text, its claims and any risk.

        Args:
            answer: score this text in place of generating one.
            fields, schema: the answer is JSON of this shape. The question is then optional.
            second_look: test each borderline object or field again, on an enlarged crop.
            generate_kwargs: arguments of `generate()`, which override those defaults.
        """
        loaded, shape, limit = self._loaded, None, ANSWER_TOKENS
        if second_look:
            require_second_look(loaded, self.calibration)
        if fields is not None or schema is not None:
            shape = Shape.of(fields, schema)
            question, limit = shape.question(question), max(SHORT_ANSWER_TOKENS, shape.max_new_tokens)
            if loaded.resolution is None and self.calibration is None:
                loaded = replace(loaded, resolution=document_resolution(self.processor))
        turns, options = self._turns(images, question or ""), {"max_new_tokens": limit, **generate_kwargs}
        loaded = loaded if answer is None else loaded.for_answer(answer)
        prompt = _encode(loaded, turns, options["max_new_tokens"] or limit)
        scoring: dict[str, Any] = {"calibration": self.calibration, "processor": self.processor, "claims": True}
        if answer is None:
            options = {"do_sample": False, "fields": fields, "schema": schema, **options}
            (found,) = api.generate(self.model, prompt.inputs, config, **scoring, **options)
        else:
            answer_ids = loaded.answer_ids(str(turns[0].parts[-1]), answer)
            (found,) = api.score(self.model, prompt.inputs, [answer_ids], config, **scoring)
            found = api.doubting_missing_fields(found, shape)
        photos = [part for part in turns[0].parts if not isinstance(part, str)]
        return look_again(prompt.loaded, photos, found) if second_look else found

    def check(self, images: _Photo | Sequence[_Photo], text: str, *, second_look: bool = False) -> Answer:
        """What `uqkernels check` gives: the claims of a text that somebody else wrote about one or more images."""
        return Checker(self._loaded, self.calibration, second_look).check(_pages(images), [text])[1][0]

    def describe(
        self,
        images: _Photo | Sequence[_Photo],
        question: str = DESCRIPTION_INSTRUCTION,
        *,
        config: TLCConfig | None = None,
        max_new_tokens: int = DESCRIPTION_TOKENS,
        **generate_options: Any,
    ) -> Description:
        """`uq.describe` for one or more images: a description that is written again wherever an object is doubtful."""
        inputs = _encode(self._loaded, self._turns(images, question), max_new_tokens).inputs
        options = {"tokenizer": self.processor, "max_new_tokens": max_new_tokens, **generate_options}
        return describe(self.model, inputs, config, **options)[0]


def _encode(loaded: LoadedModel, turns: Sequence[Turn], answer_tokens: int) -> FittedPrompt:
    prompt = encode_for_answer(loaded, turns, answer_tokens)
    if prompt.note is not None:
        warnings.warn(prompt.note, stacklevel=3)
    return prompt


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    resolution: int | str | None = None,
    system: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    fuse: bool = True,
) -> ConfiguredModel:
    """Load a model as the commands do. Each argument is the option of the same name, and has the same default.

        vlm = uq.load(calibration="calibration.json")
        print(vlm.ask("photo.jpg", "Is there a dog?").risk)

    A calibration supplies the model and the settings that it was fitted with, and refuses any that conflict.
    """
    if resolution not in (None, "native") and (type(resolution) is not int or resolution < 1):
        raise InputError(f'resolution must be a number of pixels or "native", not {resolution!r}')
    options: dict[str, Any] = {
        "revision": revision, "dtype": dtype and str(dtype).removeprefix("torch."), "quantize": quantize,
        "resolution": resolution, "system": system, "template_args": template_args or None,
    }  # fmt: skip
    name = None if model is None else os.fspath(model)
    fitted = None if calibration is None else as_calibration(calibration)
    if fitted is not None:
        name, options = fitted.adopt_model(name, options)
    loaded = loading.load(name or loading.DEFAULT_MODEL, device=device, fuse=fuse, **options)
    if fitted is not None:
        calibrated_config(examine(loaded.model), None, fitted)  # other weights are refused now
    # So that `uq.heatmap`, and a call of the processor itself, see an image as `inputs` does.
    if settings := loaded.image_options():
        images = loaded.processor.image_processor
        loaded.processor.image_processor = type(images).from_dict({**images.to_dict(), **settings})
    return ConfiguredModel(loaded, fitted)
