"""`fit --no-labels`: sets the scales and the cut-off of an object's doubt for a new model, from unlabelled results.

Each description is scored again on another photo, where few of its objects are. That gives each signal two anchors:
its usual value, and how far it moves when the object is not there. The default rule is then moved and stretched from
SmolVLM-256M's anchors to the new model's. A model that tells the two photos apart better gets fewer flags.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from uqkernels.errors import InputError
from uqkernels.evaluation.run import results
from uqkernels.files.images import pixel_hashes, read_pages
from uqkernels.files.lines import Row
from uqkernels.hf.models import loading
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.inputs import for_generation
from uqkernels.hf.observe import tracing
from uqkernels.scoring.calibration import Calibration, FittedRule, fitted_settings
from uqkernels.scoring.claims.doubt import OBJECT, OBJECT_WITHOUT_LENS, Rule
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.fitted_inputs import check_weights
from uqkernels.scoring.plan import ScoringPlan

FEWEST_PHOTOS, MOST_PHOTOS, FEWEST_OBJECTS = 12, 32, 100
TOKENS = 256  # of each description: the signals drift along a text, and the default anchors come from this many
_MOST_STRETCH = 3.0
Signals = dict[str, float]


class Anchors(NamedTuple):
    """A signal's median on the right photo, and its mean fall on another."""

    usual: float
    fall: float


# Of SmolVLM-256M on 32 of COCO's photos. `bench/claims/figures.py` works them out.
DEFAULT_ANCHORS = {
    "image_information": Anchors(0.24, 0.28),
    "lens_contrast": Anchors(0.162, 0.051),
    "attention": Anchors(-3.42, 0.51),
    "logprob": Anchors(-1.18, 1.65),
    "check": Anchors(-0.05, 3.58),
}


def _default_rule(signals: Iterable[Mapping[str, Any]]) -> Rule:
    """Results from vLLM have no lens, so a rule that is fitted to them has none, and serves there."""
    return OBJECT if all(map(OBJECT.fits, signals)) else OBJECT_WITHOUT_LENS


def own_objects(claims: Iterable[Row]) -> dict[str, Signals]:
    """The signals of each object that the model itself chose to name, by its name."""
    chosen = (own for own in claims if own["kind"] == "object" and "given" not in own["signals"])
    return {
        x["name"]: x["signals"] for x in chosen if x["tokens"][-1] < TOKENS and OBJECT_WITHOUT_LENS.fits(x["signals"])
    }


def on_another_photo(loaded: loading.LoadedModel, config: VAUQConfig, row: Row, photo: Image.Image) -> list[Row]:
    """The objects of the description in `row`, with the signals that they would have if it were of `photo`."""
    anatomy = examine(loaded.model)
    plan = ScoringPlan.make(anatomy, config, None, loaded.processor, claims=True)
    assert plan.claims is not None
    plan = replace(plan, claims=replace(plan.claims, kinds=("object",)))
    inputs = for_generation(anatomy, loaded.prompts([[photo]], [row["question"]]))
    prefill = tracing.record_prompts(loaded.model, anatomy, inputs, plan.spec)
    (answer,) = plan.score(tracing.read_answers(prefill, [row["token_ids"][:TOKENS]]), own_words=True)
    return [claim.to_json() for claim in answer.claims or ()]


def anchors(descriptions: Iterable[tuple[Sequence[Row], Sequence[Row]]]) -> dict[str, Anchors]:
    """From each description's claims on its own photo and on another."""
    both = ((own_objects(own), own_objects(other)) for own, other in descriptions)
    pairs = [(own[name], other[name]) for own, other in both for name in own if name in other]
    if not pairs:
        raise InputError("the descriptions name no objects")
    names = _default_rule(signals for pair in pairs for signals in pair).weights
    values = {name: np.array([[own[name], other[name]] for own, other in pairs]).T for name in names}
    return {name: Anchors(float(np.median(x[0])), float((x[0] - x[1]).mean())) for name, x in values.items()}


def rescaled(found: dict[str, Anchors]) -> FittedRule:
    """The default rule, moved and stretched from `DEFAULT_ANCHORS` to those that were `found`."""
    default, weights = _default_rule([found]), {}
    for name, weight in default.weights.items():
        if not found[name].fall > 0:
            raise InputError(f"the signal {name} is no lower on another photo, so it takes labels to fit this model")
        # A signal that hardly moves is mostly noise, which must not be magnified.
        weights[name] = weight * min(DEFAULT_ANCHORS[name].fall / found[name].fall, _MOST_STRETCH)
    usual = default.bias + sum(weight * DEFAULT_ANCHORS[name].usual for name, weight in default.weights.items())
    return FittedRule(weights, usual - sum(weight * found[name].usual for name, weight in weights.items()))


def _photo(row: Row, folder: Path) -> Image.Image:
    """Only a file with the pixels that the row was made from is used."""
    path = Path(row["paths"][0])
    for page in read_pages(path if path.is_file() else folder / path):
        if pixel_hashes([page]) == row["images"]:
            return page
    raise InputError(f"{path} has changed since it was described")


def _described(paths: Iterable[Path]) -> tuple[list[tuple[Row, Path]], dict[str, Any]]:
    """One description of each photo, with the folder of its results."""
    rows, settings = dict[str, tuple[Row, Path]](), dict[str, Any]()
    for path in paths:
        for row in (row for row in results.read(path) if "error" not in row):
            settings = settings or row["settings"]
            if other := results.differences(*map(fitted_settings, (row["settings"], settings))):
                raise InputError(f"{path} was made under other settings: {other}")
            if len(rows) < MOST_PHOTOS and len(row["images"]) == 1 and row.get("paths") and own_objects(row["claims"]):
                rows.setdefault(row["images"][0], (row, path.parent))
    return list(rows.values()), settings


def fit(paths: Sequence[Path], device: str | None = None) -> Calibration:
    config = None
    with contextlib.suppress(KeyError, IndexError, TypeError):
        described, settings = _described(paths)
        replay, start, stop, ratio = settings["grid"][0]
        config = VAUQConfig(range(start, stop), ratio, settings["alpha"], replay)
    if config is None:
        raise InputError("the results are not as `uqkernels run --claims` writes them")
    objects = [own for row, _ in described for own in own_objects(row["claims"]).values()]
    if len(described) < FEWEST_PHOTOS or len(objects) < FEWEST_OBJECTS:
        raise InputError(
            f"it takes {FEWEST_OBJECTS} objects in the model's own descriptions of {FEWEST_PHOTOS} image files, and "
            f"these results have {len(objects)} in {len(described)}: make them with `uqkernels run --claims`"
        )
    photos, rows = [_photo(*own) for own in described], [row for row, _ in described]
    default = _default_rule(objects)
    rule = FittedRule(default.weights, default.bias)
    before = Calibration(config, fitted_settings(settings), (), 0.0, unit="claim", rules={"object": rule})
    names = ("revision", "dtype", "quantize", "resolution", "system", "template_args")
    model, options = before.adopt_model(None, dict.fromkeys(names))
    loaded = loading.load(model, device=device, **options)
    check_weights(before, loaded.model)
    # Neighbours in a folder are often of one scene, so the other photo is half the list away.
    others = (photos[index - len(photos) // 2] for index in range(len(photos)))
    swapped = (on_another_photo(loaded, config, row, photo) for row, photo in zip(rows, others, strict=True))
    fitted = rescaled(anchors(zip((row["claims"] for row in rows), swapped, strict=True)))
    shares = {
        f"doubtful_{when}": float(np.mean([own.doubt(signals) >= own.threshold for signals in objects]))
        for when, own in (("before", rule), ("after", fitted))
    }
    measured = {"labels": False, "items": len(objects), "images": len(rows), **shares}
    return replace(before, measured=measured, rules={"object": fitted})
