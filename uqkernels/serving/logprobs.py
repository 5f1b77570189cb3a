"""The entries of OpenAI's `logprobs`, whose `bytes` spell the answer even where a token holds part of a character."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from uqkernels.scoring.fields.constraint import vocabulary_of

_BROKEN = "\ufffd"  # what a tokenizer writes for bytes that are not a whole character


def likeliest(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """From raw `logits` [B, V]: the log-probability of `tokens` [B], and the `top` likeliest tokens with theirs."""
    logprobs = logits.float().log_softmax(-1).clamp(min=-9999.0)
    best = logprobs.topk(min(top, logprobs.shape[1]))
    return logprobs.gather(1, tokens[:, None])[:, 0], best.indices, best.values


class Speller:
    """Describes the tokens of one tokenizer. `ends` are the model's end tokens."""

    def __init__(self, tokenizer: Any, ends: list[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends

    @functools.cached_property
    def special(self) -> dict[int, str]:
        return {id: token.content for id, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    @functools.cached_property
    def _lead(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _bytes(self, token: int, is_first: bool) -> bytes:
        lead = [] if is_first else self._lead  # some tokenizers drop the space that a text starts with
        text = self._decode([*lead, token])[len(self._decode(lead)) :]
        if _BROKEN not in text:
            return text.encode()
        return vocabulary_of(self._tokenizer, self._ends or [self._tokenizer.eos_token_id]).decode_bytes([token])

    def entry(
        self, ids: Sequence[int], logprob: float, top: Sequence[tuple[int, float]], keep: Collection[str] = ()
    ) -> dict[str, Any]:
        """The entry for the last of `ids`, given its `logprob`, and the `top` tokens with theirs.

        A special token has no bytes, as it is left out of the answer, unless it is one of `keep`.
        """

        def is_silent(token: int) -> bool:
            return token in self.special and self.special[token] not in keep

        def describe(token: int, logprob: float) -> dict[str, Any]:
            spelled = b"" if is_silent(token) else self._bytes(token, is_first)
            text = self.special.get(token) or spelled.decode(errors="backslashreplace")
            return {"token": text, "logprob": logprob, "bytes": list(spelled)}

        is_first = all(map(is_silent, ids[:-1]))
        return {**describe(ids[-1], logprob), "top_logprobs": [describe(*other) for other in top]}
