"""TLC's settings. The defaults are the paper's."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from uqkernels.errors import InputError
from uqkernels.scoring.claims import doubt
from uqkernels.tlc.concepts import Concepts

if TYPE_CHECKING:
    from uqkernels.tlc.estimator import Estimator

ALGEBRAIC = ("softmax", "logit", "entropy", "energy")
CONFIDENCES = (*ALGEBRAIC, "doubt")
REDUCTIONS = ("min", "mean")
MAX_NEW_TOKENS, DESCRIPTION_TOKENS = 32, 256
# The paper fits its thresholds and does not give them. This one is only a place to start.
SOFTMAX_THRESHOLD = 0.2


@dataclass(frozen=True, kw_only=True)
class TLCConfig:
    """How a caption's confidence is measured, and which captions are rejected.

    Attributes:
        confidence: "softmax", "logit", "entropy" or "energy" (the last two negated) for TLC-A, or an
            `Estimator` for TLC-L. With "doubt", any object has one minus its claim's doubt. Higher is more confident.
        concepts: the objects that decide a beam; COCO's 80 category names by default. "doubt" uses no list.
        nouns_only: a concept counts only where it is a noun, so that "an orange cat" names no orange.
        threshold: what each object must reach. Only "softmax" and "doubt" have a default.
        span_reduce: "min" or "mean" over a concept's tokens; by default "min" for TLC-A and "mean" for TLC-L.
        caption_reduce: the same over a whole caption.
        beams, length_penalty: those of `caption`'s beam search.
        drafts: the most drafts that `describe` writes of one sentence.
        abstain: when no beam passes, return no caption in place of the top beam.
    """

    confidence: "str | Estimator" = "softmax"
    concepts: Concepts = field(default_factory=Concepts.coco)
    nouns_only: bool = True
    threshold: float | None = None
    span_reduce: str | None = None
    caption_reduce: str = "mean"
    beams: int = 25
    length_penalty: float = 0.0
    drafts: int = 8
    abstain: bool = False

    def __post_init__(self) -> None:
        if self.estimator is None and self.confidence not in CONFIDENCES:
            raise InputError(f"confidence must be an Estimator or one of {CONFIDENCES}, not {self.confidence!r}")
        if not isinstance(self.concepts, Concepts):
            object.__setattr__(self, "concepts", Concepts(self.concepts))
        for name, value in (("span_reduce", self.span_reduction), ("caption_reduce", self.caption_reduce)):
            if value not in REDUCTIONS:
                raise InputError(f"{name} must be 'min' or 'mean', not {value!r}")
        if self.threshold is not None and math.isnan(self.threshold):
            raise InputError("the threshold is NaN")
        for name, count in (("beams", self.beams), ("drafts", self.drafts)):
            if not isinstance(count, int) or count < 1:
                raise InputError(f"{name} must be a positive whole number, not {count!r}")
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
    """By default, "doubt" rejects an object from the point at which it is doubtful."""
    if config.threshold is not None:
        return config.threshold
    if config.confidence == "doubt":
        return 1 - doubt.DEFAULT.rules["object"][0].threshold
    if config.confidence != "softmax":
        raise InputError("this confidence has no default threshold: fit one with `uqkernels tlc threshold`")
    return SOFTMAX_THRESHOLD
