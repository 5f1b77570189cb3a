"""TLC's settings. The defaults are the paper's."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from uqkernels.errors import InputError
from uqkernels.tlc.concepts import Concepts

if TYPE_CHECKING:
    from uqkernels.tlc.estimator import Estimator

ALGEBRAIC = ("softmax", "logit", "entropy", "energy")
REDUCTIONS = ("min", "mean")
MAX_NEW_TOKENS = 32
# The paper fits its thresholds and does not give them. This one is only a place to start.
SOFTMAX_THRESHOLD = 0.2


@dataclass(frozen=True, kw_only=True)
class TLCConfig:
    """
    Attributes:
        confidence: "softmax", "logit", "entropy" or "energy" (the last two negated) for TLC-A, or an
            `Estimator` for TLC-L. Higher is more confident.
        concepts: the words that decide a beam; COCO's 80 category names by default.
        threshold: what each concept must reach. Only "softmax" has a default.
        span_reduce: "min" or "mean" over a concept's tokens; by default "min" for TLC-A and "mean" for TLC-L.
        caption_reduce: the same over a whole caption.
        abstain: when no beam passes, return no caption in place of the top beam.
    """

    confidence: "str | Estimator" = "softmax"
    concepts: Concepts = field(default_factory=Concepts.coco)
    threshold: float | None = None
    span_reduce: str | None = None
    caption_reduce: str = "mean"
    beams: int = 25
    length_penalty: float = 0.0
    abstain: bool = False

    def __post_init__(self) -> None:
        if self.estimator is None and self.confidence not in ALGEBRAIC:
            raise InputError(f"confidence must be an Estimator or one of {ALGEBRAIC}, not {self.confidence!r}")
        if not isinstance(self.concepts, Concepts):
            object.__setattr__(self, "concepts", Concepts(self.concepts))
        for name, value in (("span_reduce", self.span_reduction), ("caption_reduce", self.caption_reduce)):
            if value not in REDUCTIONS:
                raise InputError(f"{name} must be 'min' or 'mean', not {value!r}")
        if self.threshold is not None and math.isnan(self.threshold):
            raise InputError("the threshold is NaN")
        if not isinstance(self.beams, int) or self.beams < 1:
            raise InputError(f"beams must be a positive whole number, not {self.beams!r}")
        if not math.isfinite(self.length_penalty):
            raise InputError(f"length_penalty must be finite, not {self.length_penalty}")

    @property
    def estimator(self) -> "Estimator | None":
        if isinstance(self.confidence, str):
            return None
        from uqkernels.tlc.estimator import Estimator  # it needs torch, which the commands' `--help` does not

        return self.confidence if isinstance(self.confidence, Estimator) else None

    @property
    def span_reduction(self) -> str:
        return self.span_reduce or ("min" if self.estimator is None else "mean")


def threshold_of(config: TLCConfig) -> float:
    if config.threshold is not None:
        return config.threshold
    if config.confidence != "softmax":
        raise InputError("this confidence has no default threshold: fit one with `uqkernels tlc threshold`")
    return SOFTMAX_THRESHOLD
