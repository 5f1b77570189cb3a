"""Sampled answers from any model that can generate, under any attention backend, with a seed for each prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.models.loading import end_tokens

# Plain sampling from the whole distribution, whatever the checkpoint's own generation settings are.
_PLAIN = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


class Samples(NamedTuple):
    """K answers to each of B prompts."""

    token_ids: list[list[list[int]]]  # with the end token
    logprob: Tensor  # [B, K]: the mean over an answer's tokens, at temperature 1
    states: Tensor | None  # [B, K, hidden]: of the row that predicted the answer's last token


class _Draw:
    """A logits processor that leaves one token. It inverts the distribution at a number drawn beforehand,
    so that an answer depends on its own seed, and not on its batch or on PyTorch's global generator."""

    def __init__(self, uniform: Tensor, temperature: Tensor) -> None:
        self.uniform, self.temperature = uniform, temperature
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        cumulative = (scores / self.temperature).softmax(-1).cumsum(-1)
        point = self.uniform[:, len(self.logprobs), None] * cumulative[:, -1:]
        token = torch.searchsorted(cumulative, point, right=True).clamp(max=scores.shape[1] - 1)
        self.logprobs.append(scores.gather(1, token)[:, 0] - scores.logsumexp(-1))
        return torch.full_like(scores, -torch.inf).scatter(1, token, 0.0)


@torch.no_grad()
def sample(
    model: Any,
    inputs: Mapping[str, Any],
    seeds: Sequence[int],
    count: int = 1,
    temperature: float | Sequence[float] = 1.0,
    max_new_tokens: int = 128,
    state_layer: int | None = None,
    **generate_kwargs: Any,
) -> Samples:
    """`count` answers to each prompt, all in one batch. `temperature` is one for all, or one for each prompt.

    With `state_layer`, 1 or more, each answer also gets a hidden state after that many layers.
    """
    inputs, device, prompts = pad_left(inputs), model.device, len(seeds)
    # One row of numbers a step, so that a longer limit leaves the earlier tokens as they were.
    draws = [torch.rand(max_new_tokens + 1, count, generator=torch.Generator().manual_seed(s)).T for s in seeds]
    heat = torch.tensor(temperature, dtype=torch.float32).expand(prompts).repeat_interleave(count)
    draw = _Draw(torch.cat(draws).to(device), heat[:, None].to(device))

    steps: list[Tensor] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        steps.append((output if isinstance(output, Tensor) else output[0])[:, -1].to(device, torch.float32, copy=True))

    hook = unwrap(model).get_decoder().layers[state_layer - 1].register_forward_hook(keep) if state_layer else None
    options = {**_PLAIN, "num_return_sequences": count, "max_new_tokens": max_new_tokens, **generate_kwargs}
    try:
        output = model.generate(**inputs, **options, logits_processor=[draw], return_dict_in_generate=False)
    finally:
        if hook is not None:
            hook.remove()

    tokens = output[:, inputs["input_ids"].shape[1] :]
    ends = torch.isin(tokens, tokens.new_tensor(end_tokens(model)))
    alive = ends.cumsum(1) - ends.long() == 0
    lengths = alive.sum(1)
    logprob = torch.stack(draw.logprobs[: tokens.shape[1]], 1).where(alive, 0).sum(1) / lengths
    states = torch.stack(steps, 1)[torch.arange(len(tokens)), lengths - 1].view(prompts, count, -1) if steps else None
    ids = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
    return Samples([ids[i : i + count] for i in range(0, len(ids), count)], logprob.view(prompts, count), states)
