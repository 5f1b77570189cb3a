"""Applying a calibration, which turns what we see of an answer into the probability that it is wrong."""

import json
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import Anatomy, unwrap
from uqkernels.hf.models.features import digest
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.trace import Trace
from uqkernels.vauq.answer import Answer, score_trace
from uqkernels.vauq.config import VAUQConfig, resolve

FORMAT, VERSION = "uqkernels-calibration", 1
# What a calibration fixes besides VAUQ's own settings. All but `weights` are options of the commands.
SETTINGS = ("model", "revision", "weights", "dtype", "resolution", "system", "instruction")
_ENTROPY_FLOOR = 1e-4


def describe_model(model: Any) -> dict[str, str]:
    """`dtype`, and `weights`: a hash of a few values of each parameter, which a copy or a new name keeps."""
    model = unwrap(model)
    flats = (weight.detach().reshape(-1) for weight in model.parameters())
    sample = torch.cat([flat[:: len(flat) // 8 | 1].to(model.device, torch.float32) for flat in flats])
    # Sorted, since transformers renames and reorders modules between versions.
    return {"dtype": str(model.dtype).removeprefix("torch."), "weights": digest(sample.cpu().sort().values)}


def layer_mass(trace: Trace, layers: range, exact: bool) -> Tensor:
    """[B, P]: step 2's attention, from a trace that kept each layer and head apart."""
    chosen = [index for index, layer in enumerate(trace.watch.layers) if layer in layers]
    return trace.sums(exact).mass[:, chosen].sum((1, 2))


def probe_features(trace: Trace, state_layer: int, exact: bool) -> tuple[Tensor, Tensor]:
    """Means over each answer's rows: each head's attention to the image [B, layers * H], and a state [B, hidden]."""
    mass, states = trace.sums(exact)
    assert states is not None
    rows = (trace.passes.lengths - int(not exact)).clamp(min=1)[:, None]
    heads = (mass * trace.prompt.is_image[:, None, None]).sum(-1).flatten(1)
    return heads / rows, states[:, state_layer] / rows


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

    def resolve(self, anatomy: Anatomy, config: VAUQConfig | None) -> tuple[VAUQConfig, CaptureSpec]:
        """Refuse another model or other settings, and say what scoring must gather."""
        model = describe_model(anatomy.model)
        self.adopt("dtype", model["dtype"])
        if model["weights"] != self.settings["weights"]:
            raise InputError(
                f"the calibration was fitted to {self.settings['model']}, and this model has other weights"
            )
        if config is not None:
            resolve(anatomy, config)
            for name, value in vars(config).items():
                self.adopt(name, value)
        config, layers = resolve(anatomy, self.config)
        if self.state_layer is not None and self.state_layer > anatomy.depth:
            raise InputError(f"the calibration is damaged: this model has no layer {self.state_layer}")
        probes = self.state_layer is not None
        return config, CaptureSpec(anatomy.attention_layers, detail=True) if probes else CaptureSpec(layers)

    def risks(self, trace: Trace, answers: list[Answer]) -> list[float]:
        if self.state_layer is None:
            features = torch.tensor([[answer.vauq] for answer in answers], dtype=torch.float64)
        else:
            entropies = [entropy_features(answer.entropy, answer.masked_entropy) for answer in answers]
            seen = probe_features(trace, self.state_layer, self.config.replay == "exact")
            features = torch.cat([torch.tensor(entropies, dtype=torch.float64), *(x.cpu() for x in seen)], 1)
        if features.shape[1] != len(self.weights):
            raise InputError(
                f"the calibration is damaged: it has {len(self.weights)} weights for {features.shape[1]} features"
            )
        return (features @ features.new_tensor(self.weights) + self.bias).sigmoid().tolist()

    def score(self, trace: Trace) -> list[Answer]:
        """`score_trace` with a risk on each answer, for a trace gathered as `resolve` says."""
        assert self.config.layers is not None
        exact = self.config.replay == "exact"
        mass = layer_mass(trace, self.config.layers, exact) if trace.watch.detail else None
        answers = score_trace(trace, self.config, mass)
        return [replace(a, risk=risk) for a, risk in zip(answers, self.risks(trace, answers), strict=True)]


def as_calibration(calibration: "Calibration | str | os.PathLike[str]") -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    if not isinstance(calibration, str | os.PathLike):
        raise InputError(f"calibration must be a Calibration or a path, not {type(calibration).__name__}")
    return Calibration.load(calibration)
