"""What the steps of one `generate` call produced, kept on the device.

On a GPU, launching a small operator costs the host more than the device takes to run it, and a decode step is often
limited by the host. So a step only puts its tensors on a list. They are worked up many steps at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.capture_spec import AnswerTotals

_MOST_WAITING_BYTES = 16 << 20
_MOST_WAITING_STEPS = 32


class Steps(NamedTuple):
    """T steps of B answers. Each tensor is [B, T]."""

    tokens: Tensor
    alive: Tensor  # whether the token is part of its answer
    ended: Tensor  # whether it ends an answer by itself, as opposed to by a limit
    entropy: Tensor
    logprob: Tensor
    body: AnswerTotals  # over each answer's rows but its last
    last: AnswerTotals  # the last row's, where generation fed that token


class StepLog:
    """Its length is the number of tokens that have been chosen for each answer."""

    def __init__(self, no_mass: Tensor) -> None:
        """`no_mass` is zeros, in the shape of `AnswerTotals.mass`."""
        self._body = self._last = AnswerTotals(no_mass)
        # Column t says whether an answer has a token t, so there is one column more than there are tokens.
        self._alive = no_mass.new_ones((len(no_mass), 1), dtype=torch.bool)
        self._columns: list[Tensor] = []  # tokens, ended, entropy and logprob
        self._chosen: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self._fed: list[AnswerTotals] = []
        self._tokens = self._rows = self._bytes = 0

    def __len__(self) -> int:
        return self._tokens

    def add_row(self, totals: AnswerTotals) -> None:
        """The attention and the states of the step that fed the latest token. Nobody may write to them afterwards."""
        self._fed.append(totals)
        self._bytes += totals.mass.nbytes + (0 if totals.states is None else totals.states.nbytes)

    def add_token(self, logits: Tensor, token: Tensor, done: Tensor, ended: Tensor) -> None:
        """`logits` [B, V], the token [B] drawn from them, and which rows stop. Nobody may write to them afterwards."""
        self._chosen.append((logits, token, done, ended))
        self._tokens += 1
        self._bytes += logits.nbytes
        if self._bytes >= _MOST_WAITING_BYTES or len(self._chosen) >= _MOST_WAITING_STEPS:
            self._work_up()

    def read(self) -> Steps:
        self._work_up()
        tokens, ended, entropy, logprob = self._columns
        return Steps(tokens, self._alive[:, :-1], ended, entropy, logprob, self._body, self._last)

    def _work_up(self) -> None:
        device = self._alive.device
        if self._chosen:
            logits, tokens, done, ended = map(_side_by_side, zip(*self._chosen, strict=True))
            entropy, logprob, _ = ops.token_stats(logits, tokens.to(logits.device))
            new = [x.to(device) for x in (tokens, ended, entropy, logprob) if x is not None]
            self._columns = [torch.cat(x, 1) for x in zip(self._columns, new, strict=True)] if self._columns else new
            self._alive = torch.cat([self._alive, self._alive[:, -1:] & (done.to(device).cumsum(1) == 0)], 1)
        if self._fed:
            first, self._rows = self._rows, self._rows + len(self._fed)
            fed, goes_on = self._alive[:, first : self._rows], self._alive[:, first + 1 : self._rows + 1]
            rows = [None if x[0] is None else _side_by_side(x) for x in zip(*self._fed, strict=True)]
            self._body, self._last = _added(self._body, rows, goes_on), _added(self._last, rows, fed ^ goes_on)
        self._chosen, self._fed, self._bytes = [], [], 0


def _side_by_side(steps: tuple[Tensor, ...]) -> Tensor:
    return steps[0][:, None] if len(steps) == 1 else torch.stack(steps, 1)


def _added(totals: AnswerTotals, rows: list[Tensor | None], counted: Tensor) -> AnswerTotals:
    """Add the `rows` [B, steps, ...] that are `counted` [B, steps]. The others may hold anything, NaN too."""

    def add(total: Tensor | None, more: Tensor) -> Tensor:
        summed = more.to(counted.device).where(counted.view(*counted.shape, *[1] * (more.dim() - 2)), 0).sum(1)
        return summed if total is None else total + summed

    mass, states = rows
    assert mass is not None
    return AnswerTotals(add(totals.mass, mass), None if states is None else add(totals.states, states))
