"""A scored answer, and how a trace becomes one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import Tensor

from uqkernels import ops
from uqkernels.errors import UnsupportedError
from uqkernels.hf.observe.trace import Trace
from uqkernels.vauq.config import VAUQConfig


@dataclass(frozen=True)
class Answer:
    """An answer of M tokens to a prompt with n image tokens. Entropies are in nats.

    Attributes:
        token_ids: M ids, with no padding.
        vauq: `entropy - alpha * image_information`. Higher means more likely wrong.
        entropy, masked_entropy: the mean over the tokens, with the whole image and with the core hidden.
        image_information: `masked_entropy - entropy`.
        token_entropy, token_logprob, token_masked_entropy, token_masked_logprob: M values each.
        image_attention: the attention that each of the n image tokens got from the answer, in sequence order.
        core: the hidden image tokens, as ascending positions in the unpadded prompt.
        risk: the probability of being wrong; None without a calibration.
        config: the settings that were used.
        truncated: whether a limit on length or time cut the answer off; None for an answer that was given.
    """

    token_ids: list[int]
    vauq: float
    entropy: float
    masked_entropy: float
    image_information: float
    token_entropy: list[float]
    token_logprob: list[float]
    token_masked_entropy: list[float]
    token_masked_logprob: list[float]
    image_attention: list[float]
    core: list[int]
    risk: float | None
    config: VAUQConfig
    truncated: bool | None = None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "config": self.config.to_json()}


def scores(entropies: Sequence[float], masked_entropies: Sequence[float], config: VAUQConfig) -> dict[str, float]:
    assert config.alpha is not None
    entropy, masked = fmean(entropies), fmean(masked_entropies)
    information = masked - entropy
    return {
        "vauq": entropy - config.alpha * information,
        "entropy": entropy,
        "masked_entropy": masked,
        "image_information": information,
    }


def score_trace(trace: Trace, config: VAUQConfig, mass: Tensor | None = None) -> list[Answer]:
    """Pick each core, replay once, and assemble. `mass` [B, P] stands in for the trace's own attention."""
    assert config.mask_ratio is not None
    prompt, exact = trace.prompt, config.replay == "exact"
    mass = trace.sums(exact).mass if mass is None else mass
    core = ops.topk_mask(mass, prompt.is_image, config.mask_ratio)
    per_token = (trace.passes.tokens, trace.entropy, trace.logprob, *trace.masked(core, exact))
    columns = [x.tolist() for x in per_token]
    mass, core, is_image, present = (x.cpu() for x in (mass, core, prompt.is_image, prompt.present))

    answers = []
    for row, length in enumerate(trace.passes.lengths.tolist()):
        ids, entropy, logprob, masked_entropy, masked_logprob = (x[row][:length] for x in columns)
        attention = mass[row, is_image[row]].tolist()
        if not math.isfinite(sum(entropy + masked_entropy + attention)):
            raise UnsupportedError(f"the model gave NaN or infinity for answer {row}; float16 may have overflowed")
        answers.append(
            Answer(
                token_ids=ids,
                **scores(entropy, masked_entropy, config),
                token_entropy=entropy,
                token_logprob=logprob,
                token_masked_entropy=masked_entropy,
                token_masked_logprob=masked_logprob,
                image_attention=attention,
                core=core[row, present[row]].nonzero()[:, 0].tolist(),
                risk=None,
                config=config,
                truncated=trace.truncated[row],
            )
        )
    return answers
