"""One choice of one request as it is generated: its sampling, its text, and when it stops."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

_GREEDY_BELOW = 1e-4


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None  # None for no log-probabilities at all


@dataclass
class Choice:
    """It draws from a generator of its own, so that its tokens do not depend on the rest of its batch."""

    index: int
    sampling: Sampling
    seed: int
    ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    delivered: bool = False
    _sent: int = 0  # characters

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed % 2**64)

    def draw(self, scores: Tensor) -> Tensor:
        """The next token for `scores` [V]."""
        if self.sampling.temperature < _GREEDY_BELOW:
            return scores.argmax()
        scores = scores[None] / self.sampling.temperature
        if self.sampling.top_p < 1:
            scores = TopPLogitsWarper(self.sampling.top_p)(None, scores)
        return torch.multinomial(scores[0].softmax(-1).cpu(), 1, generator=self._generator)[0].to(scores.device)

    def add(self, token: int, is_end: bool, tokenizer: Any) -> str:
        """Returns the text that is now certain: no half of a character, and nothing that may begin a stop string."""
        self.ids.append(token)
        shown = self.ids[:-1] if is_end else self.ids
        text = tokenizer.decode(shown, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        stops = [at for stop in self.sampling.stop if (at := text.find(stop)) >= 0]
        if stops or is_end or len(self.ids) == self.sampling.max_tokens:
            self.finish_reason, certain = "stop" if stops or is_end else "length", min(stops, default=len(text))
        else:
            text = text.rstrip("\ufffd")
            begun = (size for stop in self.sampling.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
            certain = len(text) - max(begun, default=0)
        new, self._sent = text[self._sent : certain], max(self._sent, certain)
        return new

    def logprobs(self, logits: Tensor, tokenizer: Any) -> list[dict[str, Any]]:
        """OpenAI's entry for the last token, from the raw `logits` [V] that it was drawn from."""
        if self.sampling.top_logprobs is None:
            return []
        logp = logits.float().log_softmax(-1).clamp(min=-9999.0)

        def entry(token: int) -> dict[str, Any]:
            # After its predecessor, since a tokenizer may drop a first token's space.
            before, after = (tokenizer.decode(self.ids[-2:-1] + more) for more in ([], [token]))
            text = after.removeprefix(before.rstrip("\ufffd"))
            return {
                "token": text,
                "logprob": logp[token].item(),
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        best = logp.topk(min(self.sampling.top_logprobs, len(logp))).indices.tolist()
        return [{**entry(self.ids[-1]), "top_logprobs": list(map(entry, best))}]
