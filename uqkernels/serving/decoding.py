"""One choice of one request as it is generated: its sampling, its text, and when it stops."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from uqkernels.hf.branches.sampling import draw_tokens, seeded_uniforms
from uqkernels.text import TextStream, align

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
    """One of a request's `n` answers. Its tokens depend on its own seed, and not on the rest of its batch."""

    index: int
    sampling: Sampling
    seed: int
    ids: list[int] = field(default_factory=list)
    content: str = ""  # all that `add` has returned
    finish_reason: str | None = None
    ended: bool = False  # by the model's end token, as opposed to a stop string or the limit
    delivered: bool = False  # its last event has been sent
    _stream: TextStream | None = None
    _held: str = ""  # text that may be the beginning of a stop string

    def __post_init__(self) -> None:
        self._uniform = seeded_uniforms(self.seed % 2**64, self.sampling.max_tokens)

    def draw(self, scores: Tensor) -> Tensor:
        """The next token for `scores` [V]."""
        if self.sampling.temperature < _GREEDY_BELOW:
            return scores.argmax()
        uniform = self._uniform[:, len(self.ids)]
        return draw_tokens(scores[None], uniform, self.sampling.temperature, self.sampling.top_p)[0]

    def add(self, token: int, is_end: bool, tokenizer: Any) -> str:
        """Returns the text that is now certain: no half of a character, and nothing that may begin a stop string."""
        self.ids.append(token)
        self._stream, self.ended = self._stream or TextStream(tokenizer), is_end
        is_last = is_end or len(self.ids) == self.sampling.max_tokens
        text = self._held + ("" if is_end else self._stream.add(token)) + (self._stream.finish() if is_last else "")
        stops = [at for stop in self.sampling.stop if (at := text.find(stop)) >= 0]
        if stops or is_last:
            self.finish_reason = "stop" if stops or is_end else "length"
            certain = min(stops, default=len(text))
        else:
            begun = (size for stop in self.sampling.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
            certain = len(text) - max(begun, default=0)
        self._held = text[certain:]
        self.content += text[:certain]
        return text[:certain]

    def unsent(self, tokenizer: Any) -> int:
        """How many characters at the end of the finished answer a stop string kept from the client."""
        return len(align(tokenizer, self.ids).text) - len(self.content) if self._held else 0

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
