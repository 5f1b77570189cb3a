"""The settings that four methods had in the first release, so that its results resume under them.

Its rows lack the settings that were added later. We still leave those out of a row when they all have the values that
were then implied, so the old and new rows of a resumed file are alike.
"""

from collections.abc import Mapping
from typing import Any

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


def defaults(name: str, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The first release's defaults for the method `name` if the settings `stored` in a row are of that age, else {}."""
    implied = _IMPLIED.get(name, {})
    if stored is None or any(setting in stored for setting in implied):
        return {}
    return implied | _CHANGED_DEFAULTS.get(name, {})


def stored_form(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What a row holds of the method's `settings`."""
    implied = _IMPLIED.get(name, {})
    if all(settings.get(setting) == value for setting, value in implied.items()):
        return {setting: value for setting, value in settings.items() if setting not in implied}
    return settings
