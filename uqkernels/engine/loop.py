"""The decode loop. A step feeds one token for each sequence of any number of generations, which join and leave freely.

Tokens are chosen on the device, and the next step is launched before the host has read them:

    device:  step t  | choose t | step t+1            | choose t+1 | step t+2
    host:    ... launch step t+1, read token t, launch choose t+1, launch step t+2 ...

So the device never waits for the host. An answer's end is seen one step late, when its last token has been fed. The
exact replay needs just that step, for the last token's attention.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.cache import CachedSequence
from uqkernels.engine.segments import PassOptions
from uqkernels.engine.transfers import Fetch, to_device

# Takes the ids so far [B, n] and scores [B, V]. One whose `reads_on_host` is true gets its ids on the CPU.
Processor = Callable[[Tensor, Tensor], Tensor]


class Stepped(NamedTuple):
    """What a step gives for each of its B rows."""

    logits: Tensor  # [B, V]
    mass: Tensor | None  # float32 [B, N], or [B, layers, heads, N] by head
    states: Tensor | None  # [B, state layers, hidden]


class Decoder(Protocol):
    def step(
        self, sequences: Sequence[CachedSequence], columns: Sequence[int], tokens: Tensor, options: PassOptions
    ) -> Stepped:
        """Put each of `tokens` [B] in its column of its sequence, in place of anything that was there or after it."""


class Chooser(Protocol):
    """Picks the tokens of B answers, and says when each is over. What it picks for a finished one is ignored."""

    def choose(self, ids: Tensor, logits: Tensor, scores: Tensor) -> Sequence[Tensor]:
        """The tokens [B] that follow `ids`, and any more tensors for `accept`. It should not wait for the device.

        `logits` [B, V] are the model's own, and `scores` are those in float32 after the processors.
        """

    def accept(self, *chosen: Tensor) -> Sequence[bool | None]:
        """Gets what `choose` returned, on the CPU. For each answer: None to go on, or whether it ended by itself."""


class Generation:
    """B answers that are written side by side, after prompts of P columns that are in the cache.

    Attributes:
        token_ids, entropy, logprob: for each answer, a value for each token that the host has read.
        endings: as `Chooser.accept` gave them.
        closed: the answers whose last token was fed too.
        mass: [2 * B, ..., P]: each answer's attention to its prompt from all its rows but the last, and then from that.
        states: [2 * B, state layers, hidden] in the same way, or None.
    """

    def __init__(
        self,
        sequences: Sequence[CachedSequence],
        ids: Tensor,
        host_ids: Tensor,
        logits: Tensor,
        chooser: Chooser,
        processors: Sequence[Processor],
        limit: int,
        options: PassOptions,
        no_mass: Tensor,
        closes: bool,
    ) -> None:
        """Chooses the first tokens, from the prefill's `logits`.

        Args:
            limit: no answer has more tokens than this.
            no_mass: zeros, in the shape of half of `mass`.
            closes: feed each answer's last token even where the host already knows that it is the last.
        """
        self.sequences, self.options, self.mass = sequences, options, torch.cat([no_mass, no_mass])
        self.states: Tensor | None = None
        self.token_ids: list[list[int]] = [[] for _ in sequences]
        self.entropy: list[list[float]] = [[] for _ in sequences]
        self.logprob: list[list[float]] = [[] for _ in sequences]
        self.endings: list[bool | None] = [None] * len(sequences)
        self.closed: set[int] = set()
        self._chooser, self._processors, self._limit, self._closes = chooser, processors, limit, closes
        self._ids, self._host_ids, self._logits = ids, host_ids, logits
        self._prompt_length, self._open = ids.shape[1], list(range(len(sequences)))
        self._complete: list[int] = []
        self._fetch: Fetch | None = None
        self._indices: dict[tuple[int, ...], Tensor] = {}
        self._choose()

    @property
    def running(self) -> int:
        """How many of the answers still need the loop."""
        return len(self._open)

    @property
    def _chosen(self) -> int:
        return self._ids.shape[1] - self._prompt_length

    def take_complete(self) -> list[int]:
        """The answers that have become ready for scoring since the last call."""
        complete, self._complete = self._complete, []
        return complete

    def _index(self, rows: Sequence[int]) -> Tensor:
        if (key := tuple(rows)) not in self._indices:
            self._indices[key] = to_device(key, self._ids.device, torch.int64)
        return self._indices[key]

    def to_feed(self) -> tuple[list[int], int, Tensor]:
        """The answers that the next step should feed, the column that it fills, and their tokens."""
        rows, tokens = self._open if self._closes or self._chosen < self._limit else [], self._ids[:, -1]
        return rows, self._ids.shape[1] - 1, tokens if len(rows) == len(tokens) else tokens[self._index(rows)]

    def _choose(self) -> None:
        logits = self._logits
        scores = logits.to(torch.float32, copy=bool(self._processors))
        for process in self._processors:
            scores = process(self._host_ids if getattr(process, "reads_on_host", False) else self._ids, scores)
        chosen = self._chooser.choose(self._ids, logits, scores)
        entropy, logprob, _ = ops.token_stats(logits, chosen[0])
        assert logprob is not None
        self._ids, self._fetch = torch.cat([self._ids, chosen[0][:, None]], 1), Fetch(entropy, logprob, *chosen)
        if logits.is_cpu:  # There is nothing to wait for, so no step need be wasted.
            self._read()
            if not self._closes:
                self._retire()

    def _read(self) -> None:
        if self._fetch is None:
            return
        (entropy, logprob, *chosen), self._fetch = self._fetch.wait(), None
        self._host_ids = torch.cat([self._host_ids, chosen[0][:, None]], 1)
        read = list(
            zip(chosen[0].tolist(), entropy.tolist(), logprob.tolist(), self._chooser.accept(*chosen), strict=True)
        )
        for row in self._open:
            token, own_entropy, own_logprob, ending = read[row]
            self.token_ids[row].append(token)
            self.entropy[row].append(own_entropy)
            self.logprob[row].append(own_logprob)
            self.endings[row] = False if ending is None and self._chosen >= self._limit else ending

    def _retire(self) -> None:
        self._complete += [row for row in self._open if self.endings[row] is not None]
        self._open = [row for row in self._open if self.endings[row] is None]

    def advance(self, rows: Sequence[int], stepped: Stepped | None) -> None:
        """Take the results of the step that fed `rows`, and choose the next tokens."""
        self._read()
        if stepped is not None:
            last = {row for row in rows if self.endings[row] is not None}
            self.closed |= last
            self._add(stepped, self._index([row + len(self.sequences) * (row in last) for row in rows]))
            whole = len(rows) == len(self.sequences)
            self._logits = stepped.logits if whole else self._logits.index_copy(0, self._index(rows), stepped.logits)
        self._retire()
        if self._open:
            self._choose()

    def _add(self, stepped: Stepped, lines: Tensor) -> None:
        if stepped.mass is not None:
            self.mass.index_add_(0, lines, stepped.mass[..., : self._prompt_length])
        if stepped.states is not None:
            if self.states is None:
                self.states = self.mass.new_zeros(len(self.mass), *stepped.states.shape[1:])
            self.states.index_add_(0, lines, stepped.states.float())


def _covering(asked: Sequence[PassOptions]) -> PassOptions:
    """Options from whose results those for each of `asked` can be had."""
    distinct = set(asked) - {PassOptions()}
    if len(distinct) <= 1:
        return next(iter(distinct), PassOptions())
    mass, states = ({i for own in distinct for i in getattr(own, name)} for name in ("mass_layers", "state_layers"))
    return PassOptions(tuple(sorted(mass)), True, tuple(sorted(states)))


def _share(stepped: Stepped, options: PassOptions, rows: slice, own: PassOptions) -> Stepped:
    """What a step under `own` options would have given for `rows`."""

    def layers(x: Tensor | None, given: Sequence[int], wanted: Sequence[int]) -> Tensor | None:
        if x is None or not wanted:
            return None
        return x[rows] if given == wanted else torch.stack([x[rows, given.index(layer)] for layer in wanted], 1)

    mass = layers(stepped.mass, options.mass_layers, own.mass_layers)
    if mass is not None and options.mass_by_head and not own.mass_by_head:
        mass = mass.sum((1, 2))
    return Stepped(stepped.logits[rows], mass, layers(stepped.states, options.state_layers, own.state_layers))


def step(decoder: Decoder, generations: Sequence[Generation]) -> list[tuple[list[int], Stepped | None]]:
    """Run one step for all of `generations`, and return the arguments of each one's `advance`.

    If it raises, none of them has changed.
    """
    fed = [own.to_feed() for own in generations]
    sequences = [own.sequences[row] for own, (rows, _, _) in zip(generations, fed, strict=True) for row in rows]
    if not sequences:
        return [([], None)] * len(generations)
    columns = [column for rows, column, _ in fed for _ in rows]
    options = _covering([own.options for own in generations])
    tokens = fed[0][2] if len(fed) == 1 else torch.cat([tokens for _, _, tokens in fed])
    stepped, shares, first = decoder.step(sequences, columns, tokens, options), [], 0
    for own, (rows, _, _) in zip(generations, fed, strict=True):
        span = slice(first, first := first + len(rows))
        shares.append((rows, _share(stepped, options, span, own.options) if rows else None))
    return shares


@torch.no_grad()
def finish(decoder: Decoder, generation: Generation) -> None:
    """Run one generation to its end."""
    while generation.running:
        generation.advance(*step(decoder, [generation])[0])
