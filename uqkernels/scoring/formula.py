"""VAUQ's formula. It takes numbers, NumPy arrays or tensors alike."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any


def image_information(entropy: Any, masked_entropy: Any) -> Any:
    """How much more uncertain the model is when the core of the image is hidden."""
    return masked_entropy - entropy


def vauq(entropy: Any, masked_entropy: Any, alpha: Any) -> Any:
    """The score: the entropy, less `alpha` times the image information. Higher means more likely wrong."""
    return entropy - alpha * image_information(entropy, masked_entropy)


def scores(token_entropy: Sequence[float], token_masked_entropy: Sequence[float], alpha: float) -> dict[str, Any]:
    """The four scores of an answer, or of a part of one, from the entropies of its tokens."""
    entropy, masked = fmean(token_entropy), fmean(token_masked_entropy)
    return {
        "vauq": vauq(entropy, masked, alpha),
        "entropy": entropy,
        "masked_entropy": masked,
        "image_information": image_information(entropy, masked),
    }
