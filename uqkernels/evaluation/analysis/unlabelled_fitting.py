"""`fit --no-labels`: sets the scales and the cut-off of an object's doubt for a new model, from unlabelled results.

The default weights suit the spread that each signal has on SmolVLM-256M. Each weight is scaled by how much narrower or
wider that signal is on the new model, and the bias is moved until as large a share of the objects is doubtful.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uqkernels.errors import InputError
from uqkernels.evaluation.run import results
from uqkernels.files.lines import Row
from uqkernels.scoring.calibration import Calibration, FittedRule, fitted_settings
from uqkernels.scoring.claims.doubt import DEFAULT
from uqkernels.scoring.config import VAUQConfig

FEWEST_PHOTOS, FEWEST_OBJECTS = 12, 100
# Of the 742 distinct objects in SmolVLM-256M's descriptions of 64 of COCO's photos: each signal's standard deviation,
# and the share that is doubtful.
_SPREADS = {"image_information": 0.74, "lens_contrast": 0.052, "logprob": 0.79, "attention": 0.68, "check": 3.5}
DOUBTFUL = 0.22


def own_objects(row: Row) -> list[dict[str, float]]:
    """The signals of each distinct object that the model itself chose to name."""
    claims = (own for own in row.get("claims") or () if own["kind"] == "object" and "given" not in own["signals"])
    return list({own["name"]: own["signals"] for own in claims}.values())


def rescaled(objects: Sequence[dict[str, float]]) -> FittedRule:
    """For the default rule that most of the `objects` come under."""
    rules = DEFAULT.rules["object"]
    ((index, _),) = Counter(next(i for i, x in enumerate(rules) if x.fits(own)) for own in objects).most_common(1)
    default = rules[index].weights
    if not default.keys() <= _SPREADS.keys():
        raise InputError("the results' claims have no signals from an image")
    values = np.array([[own[name] for name in default] for own in objects if rules[index].fits(own)], dtype=float)
    if not (np.isfinite(values).all() and values.std(0).all()):
        raise InputError("a signal is the same for every object, or is no number")
    weights = np.array([weight * _SPREADS[name] for name, weight in default.items()]) / values.std(0)
    bias = -np.quantile(values @ weights, 1 - DOUBTFUL)
    return FittedRule(dict(zip(default, weights.tolist(), strict=True)), float(bias))


def _rows(paths: Iterable[Path]) -> tuple[list[Row], dict[str, Any]]:
    rows, settings = list[Row](), dict[str, Any]()
    for path in paths:
        for row in (row for row in results.read(path) if "error" not in row):
            settings = settings or row.get("settings", {})
            if other := results.differences(*map(fitted_settings, (row.get("settings", {}), settings))):
                raise InputError(f"{path} was made under other settings: {other}")
            rows.append({name: row.get(name) for name in ("claims", "images")})
    return rows, settings


def fit(paths: Sequence[Path]) -> Calibration:
    rows, settings = _rows(paths)
    config = None
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
        objects = [own for row in rows for own in own_objects(row)]
        photos = len({tuple(row["images"]) for row in rows if own_objects(row)})
        replay, start, stop, ratio = settings["grid"][0]
        config = VAUQConfig(range(start, stop), ratio, settings["alpha"], replay)
    if config is None:
        raise InputError("the results are not as `uqkernels run --claims` writes them")
    if photos < FEWEST_PHOTOS or len(objects) < FEWEST_OBJECTS:
        raise InputError(
            f"it takes {FEWEST_OBJECTS} objects in the model's own descriptions of {FEWEST_PHOTOS} photos, and these "
            f"results have {len(objects)} in {photos}: make them with `uqkernels run --claims`"
        )
    rule = rescaled(objects)
    before = [next(x for x in DEFAULT.rules["object"] if x.fits(own)).doubt(own) >= 0.5 for own in objects]
    after = [rule.doubt(own) >= rule.threshold for own in objects if rule.fits(own)]
    shares = {"doubtful_before": float(np.mean(before)), "doubtful_after": float(np.mean(after))}
    measured = {"labels": False, "items": len(objects), "images": photos, **shares}
    return Calibration(
        config, fitted_settings(settings), (), 0.0, measured=measured, unit="claim", rules={"object": rule}
    )
