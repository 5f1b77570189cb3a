"""Seeded sampling, for the baselines and the server. It works with any model and any attention backend.

`generate(do_sample=True)` draws a whole batch from PyTorch's global generator, so an answer depends on its neighbours.
Here each answer has uniform numbers of its own, and a token is the inverse of the cumulative distribution at one.
"""

import contextlib
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from uqkernels.engine import loop, planning
from uqkernels.engine.segments import PassOptions
from uqkernels.engine.transfers import to_device
from uqkernels.hf.loop.generating import unscored
from uqkernels.hf.loop.handover import Prefilled
from uqkernels.hf.loop.steering import steer
from uqkernels.hf.models.anatomy import unwrap
from uqkernels.hf.models.inputs import pad_left
from uqkernels.hf.models.loading import end_tokens
from uqkernels.hf.models.placement import input_device
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.hf.patching import override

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


def answer_lengths(model: Any, tokens: Tensor) -> Tensor:
    """The length [B] of each row of generated `tokens` [B, T], up to and including its first end token."""
    ends = torch.isin(tokens, tokens.new_tensor(end_tokens(model)))
    return (ends.cumsum(1) - ends.long() == 0).sum(1)


class _Seeded:
    """A `Chooser` that draws each row's token, and keeps its log-probability after the logits processors."""

    def __init__(self, uniform: Tensor, temperature: Tensor, top_p: float, top_k: int, ends: Collection[int]) -> None:
        self._uniform, self._settings, self._ends = uniform, (temperature, top_p, top_k), ends
        self.token_ids: list[list[int]] = [[] for _ in uniform]
        self.logprobs: list[list[float]] = [[] for _ in uniform]
        self._steps = 0

    def choose(self, ids: Tensor, logits: Tensor, scores: Tensor) -> Sequence[Tensor]:
        tokens = draw_tokens(scores, self._uniform[:, self._steps], *self._settings)
        self._steps += 1
        return tokens, scores.gather(1, tokens[:, None])[:, 0] - scores.logsumexp(-1)

    def _has_ended(self, ids: list[int]) -> bool:
        return bool(ids) and ids[-1] in self._ends

    def accept(self, *chosen: Tensor) -> list[bool | None]:
        for ids, logprobs, token, logprob in zip(
            self.token_ids, self.logprobs, *(x.tolist() for x in chosen), strict=True
        ):
            if not self._has_ended(ids) and len(ids) < self._uniform.shape[1] - 1:
                ids.append(token)
                logprobs.append(logprob)
        return [True if self._has_ended(ids) else None for ids in self.token_ids]


def _on_the_loop(prefilled: Prefilled, chooser: _Seeded, state_layer: int | None) -> Tensor | None:
    """Returns the states of `Samples`, for which the one row of each answer is computed again."""
    loop.finish(prefilled.runner, prefilled.start(chooser))
    if not state_layer:
        return None
    segments = [
        planning.resume(layout, ids, range(len(ids) - 2, len(ids) - 1))
        if len(ids) > 1
        else layout.segment(layout.length - 1, layout.length, [])
        for layout, ids in zip(prefilled.prompt.layouts, chooser.token_ids, strict=True)
    ]
    engine, options = TransformersEngine(prefilled.anatomy, prefilled.prompt), PassOptions(state_layers=(state_layer,))
    readings = engine.run([replace(segment, state_rows=[0]) for segment in segments], options)
    return torch.stack([reading.states[0, 0] for reading in readings]).float()


def _on_generate(model: Any, chooser: _Seeded, state_layer: int | None, **arguments: Any) -> Tensor | None:
    steps, device = [], input_device(model)

    def keep_state(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        steps.append((output if isinstance(output, Tensor) else output[0])[:, -1].to(device, torch.float32, copy=True))
        return output

    with contextlib.ExitStack() as stack:
        if state_layer:
            stack.enter_context(override(unwrap(model).get_decoder().layers[state_layer - 1], "forward", keep_state))
            arguments["disable_compile"] = True  # a compiled step skips overrides
        steer(model, chooser, **arguments)
    return torch.stack([steps[len(ids) - 1][row] for row, ids in enumerate(chooser.token_ids)]) if steps else None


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
    device, prompts = input_device(model), len(seeds)
    # `generate` may run one step too many, and undo it.
    uniform = torch.cat([seeded_uniforms(seed, max_new_tokens + 1, count) for seed in seeds])
    heat = torch.tensor(temperature, dtype=torch.float32).expand(prompts).repeat_interleave(count)
    chooser = _Seeded(uniform.to(device), heat[:, None].to(device), top_p, top_k, end_tokens(model))
    arguments = {**pad_left(inputs), **_PLAIN, "max_new_tokens": max_new_tokens, **generate_kwargs}
    if (prefilled := unscored(model, count, **arguments, num_return_sequences=1)) is not None:
        states = _on_the_loop(prefilled, chooser, state_layer)
    else:
        states = _on_generate(model, chooser, state_layer, **arguments, num_return_sequences=count)
    ids, logprob = chooser.token_ids, torch.tensor(list(map(statistics.fmean, chooser.logprobs)), device=device)
    return Samples(
        [ids[i : i + count] for i in range(0, len(ids), count)],
        logprob.view(prompts, count),
        None if states is None else states.view(prompts, count, -1),
    )
