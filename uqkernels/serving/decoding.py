"""One choice of one request as it is generated: its sampling, its text, and when it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uqkernels.hf.loop.sampling import draw_tokens, seeded_uniforms
from uqkernels.serving.policy import GREEDY_BELOW
from uqkernels.serving.sampling import Penalties, token_filters
from uqkernels.text.alignment import TextStream, align


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    filters: Mapping[str, float] = field(default_factory=dict)  # `top_k` and its like, as `token_filters` takes them
    penalties: Penalties = field(default_factory=Penalties)
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None  # None for no log-probabilities at all
    keep: tuple[str, ...] = ()  # the special tokens that stay in the text


@dataclass
class Choice:
    """One of a request's `n` answers. Its tokens depend on its own seed, and not on the rest of its batch."""

    index: int
    sampling: Sampling
    seed: int
    prompt: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))  # [P], for the penalties
    ids: list[int] = field(default_factory=list)
    content: str = ""  # all that `add` has returned
    finish_reason: str | None = None
    ended: bool = False  # by the model's end token, as opposed to a stop string or the limit
    delivered: bool = False  # its last event has been sent
    _stream: TextStream | None = None
    _held: str = ""  # text that may be the beginning of a stop string

    def __post_init__(self) -> None:
        self._uniform = seeded_uniforms(self.seed % 2**64, self.sampling.max_tokens)
        self._filters = token_filters(self.sampling.filters)

    def draw(self, scores: Tensor) -> Tensor:
        """The next token for `scores` [V]."""
        scores = self.sampling.penalties.apply(scores, self.prompt, self.ids)
        if self.sampling.temperature < GREEDY_BELOW:
            return scores.argmax()
        scores = scores[None] / self.sampling.temperature
        for keep_likely in self._filters:
            scores = keep_likely(None, scores)
        return draw_tokens(scores, self._uniform[:, len(self.ids)], 1.0)[0]

    def add(self, token: int, is_end: bool, tokenizer: Any) -> str:
        """Returns the text that is now certain: no half of a character, and nothing that may begin a stop string."""
        self.ids.append(token)
        self._stream, self.ended = self._stream or TextStream(tokenizer, self.sampling.keep), is_end
        is_last = is_end or len(self.ids) == self.sampling.max_tokens
        text = self._held + ("" if is_end else self._stream.add(token)) + (self._stream.finish() if is_last else "")
        stops = [at for stop in self.sampling.stop if (at := text.find(stop)) >= 0]
        if stops or is_last:
            self.finish_reason = "stop" if stops or is_end else "length"
            certain = min(stops, default=len(text))
        else:
            begun = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.sampling.stop))
            certain = next(begun, len(text))
        self._held = text[certain:]
        self.content += text[:certain]
        return text[:certain]

    def unsent(self, tokenizer: Any) -> int:
        """How many characters at the end of the finished answer a stop string kept from the client."""
        if not self._held:
            return 0
        spelled = align(tokenizer, self.ids[: len(self.ids) - self.ended], self.sampling.keep).text
        return len(spelled) - len(self.content)
