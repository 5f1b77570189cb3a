"""Refuses a model or a prompt that a calibration was not fitted for, since its `risk` would be wrong.

The commands take their settings from the calibration. A user's own model and processor do not, so we read what we can
from the prompt's tokens, and compare the processor with the one that came with the checkpoint.
"""

import contextlib
import difflib
import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from transformers import AutoProcessor

from uqkernels.errors import InputError
from uqkernels.hf.models.chat import ChatTemplate, Turn
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.scoring.calibration import Calibration
from uqkernels.text.wording import CHOICE_INSTRUCTION

# An image processor's settings that decide how large the model sees a photo.
_SIZES = (
    "size", "do_resize", "crop_size", "do_center_crop", "image_grid_pinpoints", "crop_to_patches", "min_patches",
    "max_patches", "do_pan_and_scan", "max_image_size",
)  # fmt: skip
_LARGEST_TILED_SIDE = 4096  # SmolVLM's processor goes no further, whatever it is told


def check_weights(calibration: Calibration, model: Any) -> None:
    found, fitted = describe_model(model), calibration.settings
    calibration.adopt("dtype", found["dtype"])
    quantised = found.get("quantised")
    if found["weights"] != fitted["weights"] or fitted.get("quantised", quantised) != quantised:
        raise InputError(
            f"the calibration was fitted to {fitted['model']}, and this model has other weights"
            + (f": it was quantised to {bits}" if (bits := fitted.get("quantize")) else "")
        )
    names = {os.path.realpath(name) for name in (str(fitted["model"]), model.name_or_path)}
    if quantised and "quantised" not in fitted and len(names) > 1:
        raise InputError(
            f"this calibration is an older one, which knows its quantised model only by the name {fitted['model']}. "
            f"If {model.name_or_path} is a copy of that, put its name in the file's settings"
        )


@functools.lru_cache(4)
def _stock_processor(name: str, revision: str | None) -> Any:
    """The processor as the checkpoint has it, or None for a model that was never saved."""
    with contextlib.suppress(OSError, ValueError):
        return AutoProcessor.from_pretrained(name, revision=revision, local_files_only=True, trust_remote_code=False)
    return None


def _runs(is_image: Sequence[bool]) -> list[range]:
    """Where each unbroken run of image tokens stands."""
    groups = (list(run) for inside, run in itertools.groupby(range(len(is_image)), is_image.__getitem__) if inside)
    return [range(run[0], run[-1] + 1) for run in groups]


def _tiles_across(ids: Sequence[int], runs: Sequence[range]) -> list[int]:
    """For each image of a SmolVLM prompt, the tiles along its longer side.

    An image is its tiles, if it has several, and then a thumbnail, which has a marker of its own in front. Two tokens
    stand between the tiles of a row, and a line break makes it more between rows.
    """
    found, rows, tiles = [], 0, 0
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if ids[run.start - 1] == ids[runs[-1].start - 1]:
            found.append(max(rows, tiles // max(rows, 1), 1))
            rows = tiles = 0
        else:
            rows, tiles = rows + (following.start - run.stop > 2), tiles + 1
    return found


def _added_by(processor: Any, arguments: dict[str, Any]) -> str:
    """The longest text that these arguments of the chat template add to a prompt."""
    plain, changed = (
        ChatTemplate(processor, None, own, False).prompt([Turn("user", ["Why?"])]) for own in ({}, arguments)
    )
    edits = difflib.SequenceMatcher(None, plain, changed, autojunk=False).get_opcodes()
    return max((changed[start:stop] for kind, _, _, start, stop in edits if kind != "equal"), key=len, default="")


class FittedInputs:
    """The prompts that a calibration holds for. `processor` is the user's, if we have it."""

    def __init__(self, calibration: Calibration, model: Any, processor: Any) -> None:
        self._settings = settings = calibration.settings
        self._resolution, self._config = settings["resolution"], model.config
        stock = _stock_processor(str(settings["model"]), settings["revision"])
        stock = stock or _stock_processor(model.name_or_path, None)
        self._tokenizer: Any = getattr(stock, "tokenizer", None)
        self._stock: Any = getattr(stock, "image_processor", None)
        self._own: Any = getattr(processor, "image_processor", None)
        # For each setting, texts of which the prompt must hold one. A question with choices has its own instruction.
        self._texts = {"system": [settings["system"]], "instruction": [settings["instruction"], CHOICE_INSTRUCTION]}
        if settings.get("template_args") and self._tokenizer is not None:
            self._texts["template_args"] = [_added_by(stock, settings["template_args"])]
        self._by_the_engine = "mm_processor_kwargs" in settings.get("engine_options", ())  # checked with its options
        self._tiled = model.config.model_type in ("idefics3", "smolvlm")
        for name in _SIZES if self._stock and self._own else ():
            fitted, given = (getattr(one, name, None) for one in (self._stock, self._own))
            if fitted != given and not (self._tiled and name == "size"):  # `_check_tiles` sees to that
                raise self._refusal(f"this processor's {name} is not the checkpoint's own")

    def _refusal(self, found: str) -> InputError:
        fitted = self._resolution or ("one tile (do_image_splitting=False)" if self._tiled else "native")
        return InputError(
            f"the calibration was fitted with the resolution {fitted}, and {found}. "
            "uq.load(calibration=...) makes the inputs that it holds for"
        )

    def check(self, ids: Sequence[int], is_image: Sequence[bool]) -> None:
        """Raises InputError if this prompt, without its padding, was made under other settings."""
        if (runs := _runs(is_image)) and not self._by_the_engine:
            if self._tiled:
                self._check_tiles(_tiles_across(ids, runs))
            elif hasattr(self._stock, "merge_size"):
                self._check_area(max(map(len, runs)))
        if self._tokenizer is not None:
            self._check_words([token for token, inside in zip(ids, is_image, strict=True) if not inside])

    def _check_tiles(self, across: Sequence[int]) -> None:
        def longest_side(images: Any) -> int | None:
            return images.size["longest_edge"] if images.do_image_splitting else None

        side = self._resolution
        if side == "native":
            if self._stock is None:
                return
            side = longest_side(self._stock)
        tile = self._config.vision_config.image_size
        expected = math.ceil(min(side or tile, _LARGEST_TILED_SIDE) / tile)
        if other := set(across) - {expected}:
            raise self._refusal(f"an image of this prompt is {min(other)} tiles across, and not {expected}")
        # A processor that would give other tiles was overruled in the call, so only one that gives these counts.
        own, stock = (one and longest_side(one) for one in (self._own, self._stock))
        if self._own and own not in (side, stock) and math.ceil((own or tile) / tile) == expected:
            raise self._refusal(f"this processor has {own or 'one tile'}")

    def _check_area(self, tokens: int) -> None:
        """For Qwen, whose tokens follow a photo's size. Fewer of them are what a smaller photo gives."""
        token, size = self._stock.patch_size * self._stock.merge_size, self._stock.size
        pixels = size["longest_edge"]
        if isinstance(self._resolution, int):  # a very small photo is scaled up again, in whole tokens
            pixels = min(pixels, max((self._resolution + token / 2) ** 2, 4 * size["shortest_edge"]))
        if tokens * token**2 > pixels:
            raise self._refusal(f"an image of this prompt has {tokens} tokens, which is more than that gives")

    def _check_words(self, ids: Sequence[int]) -> None:
        def spelling(tokens: Sequence[int]) -> str:
            return "".join(self._tokenizer.decode(tokens).split())

        for name, texts in self._texts.items():
            if texts[0]:
                wanted = self._tokenizer(texts, add_special_tokens=False).input_ids
                if not any(spelling(one) in spelling(ids) for one in wanted):
                    fitted = self._settings[name]
                    raise InputError(f"the calibration was fitted with the {name} {fitted!r}, which this prompt lacks")
