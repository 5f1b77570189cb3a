"""A logits processor that keeps each answer of a batch to its `Shape`, with llguidance.

    constraint = JsonConstraint(model, processor, [shape, None])    # the second answer is free text
    model.generate(**inputs, logits_processor=[constraint])

It changes only which token is chosen. Scores are taken from the raw logits, before any processor.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import llguidance.hf
import torch
from llguidance import LLTokenizer, TokenizerWrapper
from torch import Tensor
from transformers import LogitsProcessor

from uqkernels.engine.transfers import to_device
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.loading import end_tokens
from uqkernels.scoring.fields.loops import is_inside_loop
from uqkernels.scoring.fields.matching import Matcher, Vocabulary
from uqkernels.scoring.fields.shape import Shape
from uqkernels.text.alignment import REASONING, align, opens_reasoning


class _DecodedTokens:
    """A vocabulary as `TokenizerWrapper` wants it, for a tokenizer whose tokens are text and not bytes."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, end: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end
        self.special_token_ids = [id for id, token in tokenizer.added_tokens_decoder.items() if token.special]
        # After another token, since some decoders drop the space that a text starts with.
        lead = self("a")[:1]
        skip = len(tokenizer.decode(lead))
        texts = tokenizer.batch_decode(
            [[*lead, id] for id in range(len(tokenizer))], clean_up_tokenization_spaces=False
        )
        self.tokens = [text[skip:].encode() for text in texts]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


_VOCABULARIES: weakref.WeakKeyDictionary[Any, dict[Any, Vocabulary]] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Any, ends: list[int]) -> Vocabulary:
    """Building one takes about a second, so it is kept for as long as its tokenizer."""
    known, key = _VOCABULARIES.setdefault(tokenizer, {}), (len(tokenizer), *ends)
    if key not in known:
        try:
            tokens = llguidance.hf.from_tokenizer(tokenizer, eos_token=ends)
        except ValueError:  # it reads only byte-level and SentencePiece tokenizers by itself
            tokens = LLTokenizer(TokenizerWrapper(_DecodedTokens(tokenizer, ends[0])), eos_token=ends)
        known[key] = Vocabulary(tokens)
    return known[key]


_Key = tuple[int, tuple[int, ...]]  # a prompt's index, and the tokens generated after it
_REASONING, _ENDED = "reasoning", "ended"


class JsonConstraint(LogitsProcessor):
    """For one `generate` call, with any of greedy search, sampling and beam search.

    If a prompt ends by opening a model's reasoning, the JSON starts when the model has closed it. A string that
    has fallen into a loop is closed, so that the fields after it are not lost: see `loops.py`.

    Args:
        shapes: one shape for every prompt, or a list with a shape or None for each.
        ends: the end tokens, if `generate` is given others than the model's own. One follows the JSON.
    """

    reads_on_host = True  # so the decode loop gives it `input_ids` on the CPU, wherever the scores are

    def __init__(
        self, model: Any, processor: Any, shapes: Shape | Sequence[Shape | None], ends: Sequence[int] | None = None
    ) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._ends = list(end_tokens(model) if ends is None else ends)
        if not self._ends or max(self._ends) >= len(self._tokenizer):
            raise UnsupportedError("an answer in JSON needs an end token (eos_token_id) that the tokenizer knows")
        self._shapes = [shapes] if isinstance(shapes, Shape) else list(shapes)
        self._vocabulary = vocabulary_of(self._tokenizer, self._ends)
        self._fresh = {own: Matcher(self._vocabulary, own.grammar) for own in set(self._shapes) if own}
        self._prompt_length, self._steps = 0, 0
        # Kept by tokens and not by row, because beam search moves its rows about.
        self._states: dict[_Key, Matcher | str] = {}
        self._masks: dict[_Key, Tensor] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        if self._steps == 0:
            self._prompt_length = input_ids.shape[1]
        if input_ids.shape[1] != self._prompt_length + self._steps or len(input_ids) % len(self._shapes):
            raise InputError("a JsonConstraint serves one generate() call, with a shape or None for each prompt")
        keys = self._start(input_ids) if self._steps == 0 else self._advance(input_ids)
        self._steps += 1
        self._masks = {
            key: self._allowed(state, scores, [row for row, own in enumerate(keys) if own == key])
            for key, state in self._states.items()
        }
        free = torch.ones(scores.shape[1], dtype=torch.bool)
        allowed = to_device(torch.stack([self._masks.get(key, free) for key in keys]), scores.device)
        kept = scores.masked_fill(~allowed, -torch.inf)
        # If another processor, such as `no_repeat_ngram_size`, has ruled out all that JSON allows, JSON wins.
        return kept.masked_fill(allowed & kept.isneginf().all(1, keepdim=True), 0.0)

    def _start(self, input_ids: Tensor) -> list[_Key]:
        tails = [tuple(own) for own in input_ids[:, -16:].tolist()]
        self._row_shapes = [self._shapes[row * len(self._shapes) // len(tails)] for row in range(len(tails))]
        # Rows with the same shape and the same end to their prompts start alike, as the beams of one prompt do.
        starts = list(zip(self._row_shapes, tails, strict=True))
        self._groups = [starts.index(own) for own in starts]
        for row in set(self._groups):
            if (shape := self._row_shapes[row]) is not None:
                thinking = opens_reasoning(self._tokenizer, tails[row])
                self._states[row, ()] = _REASONING if thinking else self._fresh[shape].copy()
        return [(group, ()) for group in self._groups]

    def _advance(self, input_ids: Tensor) -> list[_Key]:
        keys = list(zip(self._groups, map(tuple, input_ids[:, self._prompt_length :].tolist()), strict=True))
        constrained = {key for key in keys if self._row_shapes[key[0]] is not None}
        children = Counter((group, tokens[:-1]) for group, tokens in constrained)
        before, self._states = self._states, {}
        for group, tokens in constrained:
            state, shape = before.get((group, tokens[:-1]), _ENDED), self._row_shapes[group]
            if tokens[-1] in self._ends:
                state = _ENDED
            elif state != _ENDED and not self._masks[group, tokens[:-1]][tokens[-1]]:
                state = _ENDED  # it is padding after another stopping rule, or it fills a spare beam
            elif isinstance(state, Matcher):
                state = state.copy() if children[group, tokens[:-1]] > 1 else state
                state.consume(tokens[-1])
            elif state == _REASONING and shape is not None and self._closes_reasoning(tokens):
                state = self._fresh[shape].copy()
            self._states[group, tokens] = state
        return keys

    def _closes_reasoning(self, tokens: Sequence[int]) -> bool:
        return REASONING[1] in align(self._tokenizer, tokens[-len(REASONING[1]) :], keep=REASONING).text

    def _allowed(self, state: Matcher | str, scores: Tensor, rows: list[int]) -> Tensor:
        """bool [V], for these rows of `scores`."""
        if isinstance(state, str):
            allowed = torch.full(scores.shape[1:], state == _REASONING)
            allowed[self._ends] = state == _ENDED
            return allowed
        allowed = state.allowed(scores.shape[1], lambda: scores[rows].amax(0).cpu())
        if is_inside_loop(state.text.decode(errors="replace")):
            closing = allowed & torch.isin(torch.arange(len(allowed)), self._vocabulary.quotes)
            return closing if closing.any() else allowed
        return allowed


def generate_options(model: Any, processor: Any, shape: Shape, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate` in `options`, with the constraint and, unless they have one, a limit on length."""
    config = options.get("generation_config")
    ends = options.get("eos_token_id", getattr(config, "eos_token_id", None))
    ends = None if ends is None else torch.as_tensor(ends).flatten().tolist()
    processors = [*(options.get("logits_processor") or ()), JsonConstraint(model, processor, shape, ends)]
    limited = any(options.get(x) or getattr(config, x, None) for x in ("max_new_tokens", "max_length"))
    return {**options, "logits_processor": processors, **({} if limited else {"max_new_tokens": shape.max_new_tokens})}
