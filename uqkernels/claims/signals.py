"""The signals of one claim, from the values of its tokens and the readings of its segments."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

_TINY = 1e-6


class TokenValues(NamedTuple):
    """One value for each token of an answer: with the whole image, and with the core hidden."""

    entropy: Sequence[float]
    logprob: Sequence[float]
    masked_entropy: Sequence[float]
    masked_logprob: Sequence[float]


def odds_against(logprob: float) -> float:
    """The log-odds of anything else being said, in place of something of this log-probability."""
    return math.log(max(-math.expm1(logprob), _TINY)) - logprob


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


def attention(mass: Tensor) -> Tensor:
    """[claims]: the logarithm of the share of attention that goes to the image. `mass` is [claims, layers, H, n]."""
    return mass.sum(-1).mean((1, 2)).clamp(min=_TINY).log()


def where_it_looks(mass: Tensor) -> Tensor:
    """[claims, n]: each claim's heat map, which sums to one. `mass` is [claims, layers, H, n]."""
    heat = mass.sum((1, 2))
    return heat / heat.sum(-1, keepdim=True).clamp(min=_TINY)


def lens(states: Tensor, image_states: Tensor) -> Tensor:
    """[claims]: how much closer a claim's state [claims, D] is to the nearest image token [n, D] than the median."""
    cosines = F.normalize(states.float(), dim=-1) @ F.normalize(image_states.float(), dim=-1).T
    return cosines.amax(1) - cosines.median(1).values
