"""The signals that come from a claim's tokens alone."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_TINY = 1e-6
_ROUNDING, _MOST_OTHER_TOKENS = 0.05, 0.05


class TokenValues(NamedTuple):
    """One value for each token of an answer: with the whole image, and with the core hidden."""

    entropy: Sequence[float]
    logprob: Sequence[float]
    masked_entropy: Sequence[float]
    masked_logprob: Sequence[float]


def odds_against(logprob: float) -> float:
    """The log-odds of anything else being said, in place of something of this log-probability."""
    return math.log(max(-math.expm1(logprob), _TINY)) - logprob


def is_foreign(entropy: Sequence[float], logprob: Sequence[float]) -> bool:
    """Whether a given text is not what this model would have written, by the values of its tokens.

    The likeliest token has a log-probability of at least minus the entropy, so a token below that was not the model's
    first choice.
    """
    others = sum(own + spread < -_ROUNDING for spread, own in zip(entropy, logprob, strict=True))
    return others > _MOST_OTHER_TOKENS * len(logprob)


def from_tokens(values: TokenValues, tokens: Sequence[int]) -> dict[str, float]:
    """Sums and extremes where a mean would let a long value hide one bad digit."""
    entropy, logprob, masked_entropy, masked_logprob = ([own[index] for index in tokens] for own in values)
    return {
        "logprob": sum(logprob),
        "surprise": odds_against(sum(logprob)),
        "entropy": max(entropy),
        "image_information": fmean(masked_entropy) - fmean(entropy),
        "image_support": sum(logprob) - sum(masked_logprob),
    }
