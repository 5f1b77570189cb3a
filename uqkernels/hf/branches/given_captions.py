"""Each token's statistics for given captions, after prompts that were read once.

A caption is a segment of a side pass. A captioner that the engine cannot run, such as an encoder-decoder or a model
under another attention backend, gets padded branches in its place. So does one that the user's hooks alter, since
those then see the shapes that they were written for.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels import ops
from uqkernels.engine import planning
from uqkernels.engine.segments import PassOptions, Reading
from uqkernels.errors import InputError
from uqkernels.hf.branches.beams import Continuations
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.observe.prompt import repeat
from uqkernels.hf.passes.engine import TransformersEngine

# A pass takes this many tokens, which bounds the logits that it holds.
_TOKENS_PER_PASS = 512
_Captions = Sequence[Sequence[Sequence[int]]]  # any number of token lists for each prompt


def _padded(prompts: SharedPrompts, captions: _Captions) -> tuple[Tensor, Tensor]:
    """Tokens [B, n, T] and lengths [B, n]. Attention is causal, so the padding reaches no real token."""
    flat = [token for own in captions for caption in own for token in caption]
    if not flat:
        raise InputError("there is no caption to score")
    vocabulary = prompts.logits.shape[-1]
    if (wrong := next((token for token in flat if not 0 <= token < vocabulary), None)) is not None:
        raise InputError(f"token {wrong} is outside the model's vocabulary of {vocabulary}")
    count, width = max(map(len, captions)), max(len(caption) for own in captions for caption in own)
    rows = [[list(caption) for caption in own] + [[]] * (count - len(own)) for own in captions]
    tokens = [[caption + [0] * (width - len(caption)) for caption in own] for own in rows]
    lengths = [[len(caption) for caption in own] for own in rows]
    return torch.tensor(tokens, device=prompts.ids.device), torch.tensor(lengths, device=prompts.ids.device)


def _passes(tokens: Tensor, lengths: Tensor) -> list[Tensor]:
    """The captions [B, n, T] in groups, each cut to its own longest."""
    size = max(1, _TOKENS_PER_PASS // (len(tokens) * tokens.shape[2]))
    groups = zip(tokens.split(size, 1), lengths.split(size, 1), strict=True)
    return [group[..., : max(1, int(length.max()))] for group, length in groups]


def _join(parts: list[Tensor], width: int) -> Tensor:
    return torch.cat([F.pad(x, (0, 0) * (x.dim() - 3) + (0, width - x.shape[2])) for x in parts], 1)


def _read(engine: TransformersEngine, captions: _Captions, predict: bool, states: bool) -> list[list[Reading | None]]:
    """A reading for each caption that has a row to compute, in a table as wide as the most captions of a prompt."""
    segments = {}
    for prompt, own in enumerate(captions):
        for index, ids in enumerate(own):
            if len(ids) > (not states):
                segment = planning.read(engine.prompt.layouts[prompt], ids, last_row=states)
                segment = segment if predict else replace(segment, predicting=range(0), targets=())
                segments[prompt, index] = replace(segment, state_rows=range(len(ids)) if states else ())
    options = PassOptions(state_layers=(-1,), likeliest=states)
    found = replace(engine, max_rows=_TOKENS_PER_PASS).run(list(segments.values()), options)
    readings, count = dict(zip(segments, found, strict=True)), max(map(len, captions))
    return [[readings.get((prompt, index)) for index in range(count)] for prompt in range(len(captions))]


def _table(readings: list[list[Reading | None]], name: str, empty: Tensor) -> Tensor:
    """One field of each reading, padded to [B, n, T, ...]. `empty` has no rows, and stands in where there is none."""
    values = [empty if reading is None else getattr(reading, name) for own in readings for reading in own]
    return pad_sequence(values, batch_first=True).unflatten(0, (len(readings), -1))


def _states(readings: list[list[Reading | None]]) -> Tensor:
    some = next(reading for own in readings for reading in own if reading is not None)
    return _table(readings, "states", some.states[:0])[..., 0, :]


def _force_as_segments(
    engine: TransformersEngine, prompts: SharedPrompts, captions: _Captions, states: bool
) -> Continuations:
    tokens, lengths = _padded(prompts, captions)
    readings = _read(engine, captions, predict=True, states=states)
    logits = prompts.logits[:, None].expand(-1, tokens.shape[1], -1)
    first = {
        **ops.token_stats(logits, tokens[..., 0])._asdict(),
        **({"likeliest": logits.argmax(-1)} if states else {}),
    }
    values: dict[str, Any] = {
        name: torch.cat([x[..., None], _table(readings, name, x[0, :0])], dim=2) for name, x in first.items()
    }
    return Continuations(tokens, lengths, **values, states=_states(readings) if states else None)


@torch.no_grad()
def force(prompts: SharedPrompts, captions: _Captions, states: bool = False) -> Continuations:
    """The statistics of given captions. With `states`, also their hidden states and the model's own choices."""
    if prompts.engine is not None and not prompts.altered:
        return _force_as_segments(prompts.engine, prompts, captions, states)
    tokens, lengths = _padded(prompts, captions)
    columns: list[list[Tensor]] = []
    for group in _passes(tokens, lengths):
        _, count, width = group.shape
        rows = group.flatten(0, 1)
        logits, hidden = repeat(prompts.logits, count)[:, None], None
        if steps := width if states else width - 1:
            later, hidden = prompts.own_branches(count, steps).feed(rows[:, :steps], states=states)
            logits = torch.cat([logits, later[:, : width - 1]], 1)
        stats = ops.token_stats(logits, rows.to(logits.device))
        values = (stats.logprob, stats.entropy, stats.logsumexp, logits.argmax(-1), hidden)
        columns.append([x.unflatten(0, (-1, count)).to(tokens.device) for x in values if x is not None])
    logprob, entropy, logsumexp, likeliest, *rest = (
        _join(list(parts), tokens.shape[2]) for parts in zip(*columns, strict=True)
    )
    return Continuations(
        tokens, lengths, logprob, entropy, logsumexp, states=rest[0] if rest else None, likeliest=likeliest
    )


@torch.no_grad()
def read_states(prompts: SharedPrompts, captions: _Captions) -> Tensor:
    """`force(...).states` [B, n, T, D], without the cost of the logits."""
    tokens, lengths = _padded(prompts, captions)
    if prompts.engine is not None and not prompts.altered:
        return _states(_read(prompts.engine, captions, predict=False, states=True))
    parts = []
    for group in _passes(tokens, lengths):
        _, count, width = group.shape
        _, hidden = prompts.own_branches(count, width).feed(group.flatten(0, 1), logits=False, states=True)
        parts.append(hidden.unflatten(0, (-1, count)))
    return _join(parts, tokens.shape[2])
