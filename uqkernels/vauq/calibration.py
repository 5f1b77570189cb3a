"""A calibration file, which turns an answer's scores into the probability that it is wrong. `scoring.py` applies it."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqkernels.errors import InputError
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.config import VAUQConfig

FORMAT, VERSION = "uqkernels-calibration", 1
# What a calibration fixes besides VAUQ's own settings. All but `weights` are options of the commands.
SETTINGS = ("model", "revision", "weights", "dtype", "resolution", "system", "instruction")
_ENTROPY_FLOOR = 1e-4


def entropy_features(entropy: float, masked_entropy: float) -> list[float]:
    """The logarithms spread out the confident answers, whose entropies crowd near zero."""
    both = (entropy, masked_entropy)
    return [*both, *(math.log(max(x, 0) + _ENTROPY_FLOOR) for x in both)]


@dataclass(frozen=True)
class Calibration:
    """What `uqkernels fit` wrote. `risk` is the logistic function of `weights @ features + bias`.

    Attributes:
        config: the tuned VAUQ settings, which scoring adopts.
        settings: the model, precision, image resolution and prompt that it holds for.
        state_layer: None when the one feature is the VAUQ score. Otherwise the features are the probe's: the
            entropies, each head's attention to the image, and the mean state after this many layers.
        threshold: show an answer when its risk is at most this. None if the data supported no threshold.
        max_error, confidence: with probability `confidence`, at most `max_error` of such answers are wrong.
        measured: the out-of-fold figures of the fit.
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(map(float, self.weights)))
        if None in vars(self.config).values() or not set(SETTINGS) <= set(self.settings):
            raise InputError("a setting is missing")
        if not all(map(math.isfinite, (*self.weights, self.bias, self.threshold or 0))):
            raise InputError("a weight is not a finite number")
        if not (self.state_layer is None or (isinstance(self.state_layer, int) and self.state_layer >= 0)):
            raise InputError(f"state_layer cannot be {self.state_layer!r}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        try:
            content = json.loads(Path(path).read_bytes())
        except FileNotFoundError:
            raise InputError(f"there is no calibration at {path}") from None
        except ValueError:
            content = None
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise InputError(f"{path} is not a calibration file: `uqkernels fit` writes one")
        if (version := content.pop("version", None)) != VERSION:
            raise InputError(f"{path} has format version {version}, and this release reads {VERSION}")
        try:
            config = content.pop("config")
            return cls(VAUQConfig(**{**config, "layers": range(*config["layers"])}), **content)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the calibration {path} is damaged: {error}") from None

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "weights"}
        head = {"format": FORMAT, "version": VERSION}
        return {**head, **fields, "config": self.config.to_json(), "weights": list(self.weights)}

    def save(self, path: str | os.PathLike[str]) -> None:
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in self.to_json().items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    def abstains(self, answer: Answer) -> bool:
        """Whether to hold `answer` back, so as to keep the error among the others within `max_error`."""
        if self.threshold is None:
            raise InputError("this calibration has no abstention threshold: see `uqkernels fit --max-error`")
        if answer.risk is None:
            raise InputError("this answer has no risk: score it with calibration=")
        return answer.risk > self.threshold

    def _conflict(self, name: str, fitted: Any, given: Any) -> InputError:
        return InputError(f"the calibration was fitted with {name} {fitted!r}, and cannot serve {given!r}")

    def adopt(self, name: str, given: Any) -> Any:
        """The fitted value of one of `settings` or `config`, which `given` must equal unless it is None."""
        fitted = self.settings[name] if name in self.settings else getattr(self.config, name)
        if given is not None and given != fitted:
            raise self._conflict(name, fitted, given)
        return fitted


def as_calibration(calibration: "Calibration | str | os.PathLike[str]") -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    if not isinstance(calibration, str | os.PathLike):
        raise InputError(f"calibration must be a Calibration or a path, not {type(calibration).__name__}")
    return Calibration.load(calibration)
