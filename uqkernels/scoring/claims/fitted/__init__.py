"""Each JSON file has the weights for one checkpoint's heat maps. `bench/claims/fit_heat.py` writes them."""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from importlib import resources
from typing import Any, NamedTuple

from uqkernels.scoring.claims.doubt import DEFAULT, DoubtWeights
from uqkernels.scoring.claims.grounding import HeatWeights


class ModelWeights(NamedTuple):
    doubt: DoubtWeights = DEFAULT
    heat: HeatWeights | None = None


@functools.cache
def _files() -> list[dict[str, Any]]:
    return [
        json.loads(file.read_bytes()) for file in resources.files(__name__).iterdir() if file.name.endswith(".json")
    ]


def weights_for(layers: int, heads: int, fingerprint: Callable[[], str]) -> ModelWeights:
    """The weights fitted to this very checkpoint, or else the default ones. Only a model of a known shape is hashed."""
    for known in _files():
        if (len(known["heads"]), len(known["heads"][0])) == (layers, heads) and known["fingerprint"] == fingerprint():
            doubt = replace(DEFAULT, name=f"{DEFAULT.name}, with heat maps fitted to {known['name']}")
            return ModelWeights(doubt, HeatWeights(known["heads"], known["lens"]))
    return ModelWeights()
