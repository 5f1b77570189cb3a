"""A scored answer."""

from dataclasses import dataclass
from typing import Any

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
