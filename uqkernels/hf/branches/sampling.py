"""Seeded sampling, for the baselines and the server. It works with any model and any attention backend.

`generate(do_sample=True)` draws a whole batch from PyTorch's global generator, so an answer depends on its neighbours.
Here each answer has uniform numbers of its own, and a token is the inverse of the cumulative distribution at one.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.models.loading import end_tokens
from uqkernels.hf.models.placement import input_device
from uqkernels.hf.patching import override
from uqkernels.transfers import to_device

# Turns off the checkpoint's own sampling settings. Its repetition penalty stays, as it does in a greedy answer.
_PLAIN = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


class Samples(NamedTuple):
    """K answers to each of B prompts."""

    token_ids: list[list[list[int]]]  # with the end token
    logprob: Tensor  # [B, K]: the mean over an answer's tokens, at temperature 1
    states: Tensor | None  # [B, K, hidden]: of the row that predicted the answer's last token


def seeded_uniforms(seed: int, steps: int, count: int = 1) -> Tensor:
    """[count, steps]: a number in [0, 1) for each token of `count` answers. More steps leave the first as they were."""
    return torch.rand(steps, count, generator=torch.Generator().manual_seed(seed)).T


def draw_tokens(
    scores: Tensor, uniform: Tensor, temperature: Tensor | float, top_p: float = 1.0, top_k: int = 0
) -> Tensor:
    """The tokens [B] that `uniform` [B] picks from the logits `scores` [B, V]. A tensor `temperature` is [B, 1]."""
    scores = scores / temperature
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    cumulative = scores.softmax(-1).cumsum(-1)
    point = to_device(uniform, scores.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point, right=True)[:, 0].clamp(max=scores.shape[1] - 1)


def force_tokens(scores: Tensor, tokens: Tensor) -> Tensor:
    """What a logits processor returns so that `generate` has no choice but `tokens` [B]."""
    return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0.0)


def answer_lengths(model: Any, tokens: Tensor) -> Tensor:
    """The length [B] of each row of generated `tokens` [B, T], up to and including its first end token."""
    ends = torch.isin(tokens, tokens.new_tensor(end_tokens(model)))
    return (ends.cumsum(1) - ends.long() == 0).sum(1)


class _Draw:
    """A logits processor that draws each row's token, and keeps its log-probability."""

    def __init__(self, uniform: Tensor, temperature: Tensor, top_p: float, top_k: int) -> None:
        self.uniform, self.temperature, self.top_p, self.top_k = uniform, temperature, top_p, top_k
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = draw_tokens(scores, self.uniform[:, len(self.logprobs)], self.temperature, self.top_p, self.top_k)
        self.logprobs.append(scores.gather(1, tokens[:, None])[:, 0] - scores.logsumexp(-1))
        return force_tokens(scores, tokens)


@torch.no_grad()
def sample(
    model: Any,
    inputs: Mapping[str, Any],
    seeds: Sequence[int],
    count: int = 1,
    temperature: float | Sequence[float] = 1.0,
    max_new_tokens: int = 128,
    state_layer: int | None = None,
    top_p: float = 1.0,
    top_k: int = 0,
    **generate_kwargs: Any,
) -> Samples:
    """`count` answers to each prompt, all in one batch. `temperature` is one for all, or one for each prompt.

    With `state_layer`, 1 or more, each answer also gets a hidden state after that many layers.
    """
    inputs, device, prompts = pad_left(inputs), input_device(model), len(seeds)
    # `generate` may run one step too many, and undo it.
    draws = [seeded_uniforms(seed, max_new_tokens + 1, count) for seed in seeds]
    heat = torch.tensor(temperature, dtype=torch.float32).expand(prompts).repeat_interleave(count)
    draw = _Draw(torch.cat(draws).to(device), heat[:, None].to(device), top_p, top_k)

    steps: list[Tensor] = []

    def keep_state(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        steps.append((output if isinstance(output, Tensor) else output[0])[:, -1].to(device, torch.float32, copy=True))
        return output

    options = {**_PLAIN, "num_return_sequences": count, "max_new_tokens": max_new_tokens, **generate_kwargs}
    with contextlib.ExitStack() as stack:
        if state_layer:
            stack.enter_context(override(unwrap(model).get_decoder().layers[state_layer - 1], "forward", keep_state))
            options["disable_compile"] = True  # a compiled step skips overrides
        output = model.generate(**inputs, **options, logits_processor=[draw], return_dict_in_generate=False)

    tokens = output[:, inputs["input_ids"].shape[1] :]
    lengths = answer_lengths(model, tokens)
    alive = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    logprob = torch.stack(draw.logprobs[: tokens.shape[1]], 1).where(alive, 0).sum(1) / lengths
    states = torch.stack(steps, 1)[torch.arange(len(tokens)), lengths - 1].view(prompts, count, -1) if steps else None
    ids = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
    return Samples([ids[i : i + count] for i in range(0, len(ids), count)], logprob.view(prompts, count), states)
