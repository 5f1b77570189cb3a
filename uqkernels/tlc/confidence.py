"""TLC-A's confidence for a token, and the confidence of a concept from those of its tokens."""

from collections.abc import Sequence

from torch import Tensor

from uqkernels.tlc.config import TLCConfig
from uqkernels.tlc.results import Span, reduce_values
from uqkernels.tlc.spans import Offsets, tokens_over


def algebraic(config: TLCConfig, logprob: Tensor, entropy: Tensor, logsumexp: Tensor) -> Tensor:
    match config.confidence:
        case "softmax":
            return logprob.exp()
        case "logit":
            return logprob + logsumexp
        case "entropy":
            return -entropy
        case _:  # the energy is minus the log-sum-exp
            return logsumexp


def concept_spans(config: TLCConfig, text: str, offsets: Offsets, values: Sequence[float]) -> list[Span]:
    """Each mention of a concept in `text`, given each token's characters and confidence."""
    found = []
    for concept, start, end in config.concepts.find(text, config.nouns_only):
        tokens = tokens_over(offsets, start, end)
        value = reduce_values(values[tokens.start : tokens.stop], config.span_reduction)
        found.append(Span(concept, text[start:end], tokens.start, tokens.stop, value))
    return found
