"""What is different about the work that users stored with earlier releases, so that all of it still opens and resumes.

The stores call the functions here, and keep only the steps that they take on a stale row.

| Stored | Difference |
| --- | --- |
| Results | Four methods had fewer settings; a dotted field was quoted; some images were misread |
| Results, TLC-L work folders | There was no hash of quantised weights |
| Calibrations | Version 1 has no `reask`, `unit` or `rules`, which take their defaults |
| Results | A wrong answer held its finished `heatmap`, which the report still shows |
| Calibrations | A quantised model was known by its name alone (`scoring/fitted_inputs.py`) |
| TLC-L work folders | Features had no hash of their image, so they are compared once (`tlc/items.py`) |
| Captions | A row had no hash of its image, so it is made again once, and compared (`captions/store.py`) |
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from uqkernels.files.images import as_shown, open_source

_PLAIN_SAMPLING = {"top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_IMPLIED: dict[str, dict[str, Any]] = {
    "chain_of_embeddings": {"relative": False},
    "eigenscore": _PLAIN_SAMPLING,
    "semantic_entropy": _PLAIN_SAMPLING,
    "vl_uncertainty": {**_PLAIN_SAMPLING, "by_option": False},
}
_CHANGED_DEFAULTS: dict[str, dict[str, Any]] = {
    "eigenscore": {"samples": 5, "temperature": 1.0},
    "vl_uncertainty": {"temperature": 1.0},
}


def method_defaults(name: str, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The first release's defaults for the method `name` if the settings `stored` in a row are of that age, else {}."""
    implied = _IMPLIED.get(name, {})
    if stored is None or any(setting in stored for setting in implied):
        return {}
    return implied | _CHANGED_DEFAULTS.get(name, {})


def method_as_stored(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What a row holds of the method's `settings`. Later ones are left out while they have their implied values."""
    implied = _IMPLIED.get(name, {})
    if all(settings.get(setting) == value for setting, value in implied.items()):
        return {setting: value for setting, value in settings.items() if setting not in implied}
    return settings


def calibration_as_hashed(content: dict[str, Any]) -> dict[str, Any]:
    """Results hold a hash of their calibration's JSON in the lowest version that has all of it."""
    if content["reask"] or content["rules"]:
        return content
    later = content["settings"].keys() & {"template_args", "quantize", "quantised", "engine_options"}
    return {name: x for name, x in content.items() if name not in ("reask", "unit", "rules")} | {
        "version": 2 if later else 1
    }


def field_name(name: str) -> str:
    """A field such as `Order No.`, as older results and calibrations spell it."""
    return f"[{json.dumps(name)}]" if re.search(r"[.\[\]]", name) else name


def with_weights_hash(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A stored description of a model. If it has no hash of quantised weights, it is taken to agree with `now`'s."""
    return {name: now[name] for name in now.keys() & {"quantised"}} | dict(stored)


def image_as_first_read(source: Path | bytes) -> Image.Image:
    """The first release read only the first page, mapped a path into memory, and knew one scale of deep grey."""
    with open_source(source) as file, Image.open(source if isinstance(source, Path) else file) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    return as_shown(image.convert("L") if image.mode == "F" else image)


def is_same_caption(old: Any, new: Any) -> bool:
    """Whether the JSON value `new` has all that `old` has, up to rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(is_same_caption(value, new.get(name)) for name, value in old.items())
    if isinstance(old, list) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(is_same_caption, old, new))
    return abs(old - new) < 1e-3 if isinstance(old, float) and isinstance(new, float) else bool(old == new)
