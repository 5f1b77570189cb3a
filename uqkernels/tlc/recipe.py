"""The settings for training TLC-L."""

import math
from dataclasses import dataclass

from uqkernels.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are from the paper's Appendix E. An epoch draws one training item for each image."""

    epochs: int = 200
    batch_size: int = 256
    learning_rate: float = 1e-3
    final_learning_rate: float = 2e-7
    warmup: float = 0.06
    clip: float = 1.0
    layers: int = 4
    heads: int = 4
    width: int | None = None  # the captioner's
    hidden: int = 512
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"the learning rate must be positive, not {self.learning_rate}")
        if self.width is not None and self.width % self.heads:
            raise InputError(f"the estimator's width, {self.width}, must be a multiple of its {self.heads} heads")

    def rate(self, step: int, steps: int) -> float:
        """A linear warm-up, then polynomial decay of degree 1."""
        rising = int(self.warmup * steps)
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        left = (steps - 1 - step) / max(1, steps - 1 - rising) if steps > 1 else 1.0
        return self.final_learning_rate + (self.learning_rate - self.final_learning_rate) * left
