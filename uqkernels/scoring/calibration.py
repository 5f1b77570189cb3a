"""A calibration file, which turns scores into the probability that an answer, a claim or a field is wrong.

`plan.py` applies it.
"""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from uqkernels.errors import InputError
from uqkernels.files import older_formats
from uqkernels.files.hashing import digest
from uqkernels.files.records import read_json
from uqkernels.files.writing import write_file
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims.claim import Claim, Kind
from uqkernels.scoring.claims.doubt import DoubtWeights, Rule
from uqkernels.scoring.config import VAUQConfig

FORMAT, VERSION = "uqkernels-calibration", 2
UNITS = ("answer", "claim", "field")
# What a calibration fixes besides VAUQ's own settings. All but `weights` are options of the commands.
SETTINGS = ("model", "revision", "weights", "dtype", "resolution", "system", "instruction")
# Stored only where they are in force.
OPTIONAL_SETTINGS = ("template_args", "quantize", "quantised", "engine_options")
_ENTROPY_FLOOR = 1e-4


def fitted_settings(of_results: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a results file's settings that a calibration fitted to it must keep."""
    optional = [name for name in OPTIONAL_SETTINGS if of_results.get(name)]
    return {name: of_results.get(name) for name in (*SETTINGS, "max_new_tokens", *optional)}


def entropy_features(entropy: float, masked_entropy: float) -> list[float]:
    """The logarithms spread out the confident answers, whose entropies crowd near zero."""
    both = (entropy, masked_entropy)
    return [*both, *(math.log(max(x, 0) + _ENTROPY_FLOOR) for x in both)]


def reask_features(reask: float | None) -> list[float]:
    """The signal, and whether the answer lacks it."""
    return [reask or 0.0, float(reask is None)]


@dataclass(frozen=True)
class FittedRule(Rule):
    """A rule whose bias has an offset for each field's name, since some fields are misread far more than others."""

    offsets: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.bias, self.threshold, *self.weights.values(), *self.offsets.values()))):
            raise InputError("a weight is not a finite number")


@dataclass(frozen=True)
class _CalibratedWeights(DoubtWeights):
    """With `by_author`, a rule that was fitted to the model's own words leaves those with the signal `given` alone."""

    fitted: Mapping[str, FittedRule]
    by_author: bool

    def judge(self, claim: Claim) -> Claim:
        rule = self.fitted.get(claim.kind)
        if rule is None or not rule.fits(claim.signals):
            return super().judge(claim)
        if self.by_author and "given" in claim.signals and "given" not in rule.weights:
            return super().judge(claim)
        offset = rule.offsets.get(claim.name, rule.offsets.get(older_formats.field_name(claim.name), 0.0))
        doubt = replace(rule, bias=rule.bias + offset).doubt(claim.signals)
        return replace(claim, doubt=doubt, doubtful=doubt >= rule.threshold)


@dataclass(frozen=True)
class Calibration:
    """What `uqkernels fit` wrote. `risk` is the logistic function of `weights @ features + bias`.

    One that was fitted for claims or fields gives no `risk`. It has `rules`, which make their `doubt` a probability.

    Attributes:
        config: the tuned VAUQ settings, which scoring adopts.
        settings: the model, precision, image resolution and prompt that it holds for.
        state_layer: None when the one feature is the VAUQ score. Otherwise the features are the probe's: the
            entropies, each head's attention to the image, and the mean state after this many layers.
        threshold: show an answer when its risk is at most this. None if the data supported no threshold.
        max_error, confidence: with probability `confidence`, at most `max_error` of such answers are wrong.
        measured: the out-of-fold figures of the fit.
        reask: the features end with the `reask` signal.
        unit: what was fitted: "answer", "claim" or "field".
        rules: for each kind of claim that was fitted, its weights, and the doubt from which it is doubtful.
    """

    config: VAUQConfig
    settings: dict[str, Any]
    weights: tuple[float, ...] = field(repr=False)
    bias: float
    state_layer: int | None = None
    threshold: float | None = None
    max_error: float | None = None
    confidence: float | None = None
    measured: dict[str, Any] = field(default_factory=dict, repr=False)
    reask: bool = False
    unit: str = "answer"
    rules: dict[str, FittedRule] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(map(float, self.weights)))
        if None in vars(self.config).values() or not set(SETTINGS) <= set(self.settings):
            raise InputError("a setting is missing")
        if not all(map(math.isfinite, (*self.weights, self.bias, self.threshold or 0))):
            raise InputError("a weight is not a finite number")
        if not (self.state_layer is None or (isinstance(self.state_layer, int) and self.state_layer >= 0)):
            raise InputError(f"state_layer cannot be {self.state_layer!r}")
        if self.unit not in UNITS or (self.unit == "answer") == bool(self.rules):
            raise InputError(f"its unit, {self.unit!r}, does not go with its rules")
        if unknown := self.rules.keys() - set(get_args(Kind)):
            raise InputError(f"there is no kind of claim {min(unknown)!r}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        if not os.path.exists(path):
            raise InputError(f"there is no calibration at {path}")
        try:
            content = read_json(Path(path))
        except InputError as error:
            raise InputError(f"{path} is not a calibration file: {str(error).replace(str(path), 'it', 1)}") from None
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise InputError(f"{path} is not a calibration file: `uqkernels fit` writes one")
        if (version := content.pop("version", None)) not in (1, VERSION):
            raise InputError(f"{path} has format version {version}, and this release reads 1 to {VERSION}")
        try:
            config = content.pop("config")
            content["rules"] = {kind: FittedRule(**rule) for kind, rule in content.get("rules", {}).items()}
            return cls(VAUQConfig(**{**config, "layers": range(*config["layers"])}), **content)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the calibration {path} is damaged: {error}") from None

    def to_json(self) -> dict[str, Any]:
        rules = {kind: vars(rule) for kind, rule in self.rules.items()}
        fields = {name: x for name, x in vars(self).items() if name != "weights"}
        own = {"rules": rules, "config": self.config.to_json(), "weights": list(self.weights)}
        return {"format": FORMAT, "version": VERSION, **fields, **own}

    def fingerprint(self) -> str:
        """What a results file stores of the calibration that it was scored with."""
        return digest(older_formats.calibration_as_hashed(self.to_json()))[:16]

    def doubt_weights(self, others: DoubtWeights, by_author: bool = False) -> DoubtWeights:
        """The fitted rules, with `others` for the claims that they do not cover. The name tells fits apart."""
        mark = hashlib.sha256(json.dumps(self.to_json()["rules"]).encode()).hexdigest()[:8]
        labelled = self.measured.get("labels") is not False
        name = f"{'calibration' if labelled else 'fit without labels'} {mark} ({', '.join(self.rules)})"
        return _CalibratedWeights(name, others.rules, self.rules, by_author or not labelled)

    def save(self, path: str | os.PathLike[str]) -> None:
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in self.to_json().items())
        write_file(path, "{\n" + ",\n".join(lines) + "\n}\n")

    def abstains(self, answer: Answer) -> bool:
        """Whether to hold `answer` back, so as to keep the error among the others within `max_error`."""
        if self.rules:
            raise InputError(f"this calibration is for each {self.unit}, and not for whole answers: see `doubtful`")
        if self.threshold is None:
            raise InputError("this calibration has no abstention threshold: see `uqkernels fit --max-error`")
        if answer.risk is None:
            raise InputError("this answer has no risk: score it with calibration=")
        return answer.risk > self.threshold

    def _conflict(self, name: str, fitted: Any, given: Any) -> InputError:
        return InputError(f"the calibration was fitted with {name} {fitted!r}, and cannot serve {given!r}")

    def adopt(self, name: str, given: Any) -> Any:
        """The fitted value of one of `settings` or `config`, which `given` must equal unless it is None."""
        fitted = getattr(self.config, name) if name in vars(self.config) else self.settings.get(name)
        if given is not None and given != fitted:
            raise self._conflict(name, fitted, given)
        return fitted

    def adopt_model(self, name: str | None, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The model to load, and `options` after `adopt`. The model may be a copy under another name."""
        name, revision = name or self.settings["model"], options["revision"]
        adopted = {key: self.adopt(key, given) for key, given in options.items() if key != "revision"}
        own = self.settings["revision"] if name == self.settings["model"] else None
        return name, {**adopted, "revision": revision or own}


def as_calibration(calibration: "Calibration | str | os.PathLike[str]") -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    if not isinstance(calibration, str | os.PathLike):
        raise InputError(f"calibration must be a Calibration or a path, not {type(calibration).__name__}")
    return Calibration.load(calibration)
