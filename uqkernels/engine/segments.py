"""What a side pass is given, and what it returns.

A *column* is a token's index in a cached sequence, padding included. A *row* is a token that the pass computes,
and rows are counted from the start of their own segment.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A few rows that see each other causally, and see the first `prefix` columns of one cached sequence.

    Its rows are the prompt's columns `recomputed`, followed by `tokens`.

    Attributes:
        sequence: which of the cached sequences it continues.
        recomputed: prompt columns from `prefix` on, ascending, each with its original embedding and position.
        tokens: text tokens, placed in consecutive columns from `start`.
        hidden: columns that no row sees, whether they are cached or recomputed.
        predicting: the rows whose next-token statistics are wanted.
        targets: for each of those rows, the token whose log-probability is wanted.
        candidates: more tokens whose log-probabilities are wanted, at the last predicting row.
        candidate_rows: for each candidate, another row to take it at, as an index into `predicting`.
        mass_rows: each of these ranges of rows gets the sum of its attention to each column of the prefix.
        state_rows: the rows whose hidden states are wanted.
    """

    sequence: int
    prefix: int
    recomputed: Sequence[int] = ()
    tokens: Sequence[int] = ()
    start: int
    hidden: Collection[int] = ()
    predicting: range = range(0)
    targets: Sequence[int] = ()
    candidates: Sequence[int] = ()
    candidate_rows: Sequence[int] = ()
    mass_rows: Sequence[range] = ()
    state_rows: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.recomputed) + len(self.tokens)

    @property
    def columns(self) -> list[int]:
        """The column of each row."""
        return [*self.recomputed, *range(self.start, self.start + len(self.tokens))]


@dataclass(frozen=True)
class PassOptions:
    """Which layers the segments' attention and states come from.

    Attributes:
        mass_layers: the layers whose attention is summed.
        mass_by_head: keep each of those layers, and each head, apart.
        state_layers: states are taken after this many layers each; 0 is the embeddings, and -1 the head's input.
        likeliest: also find each predicting row's likeliest token, which takes storing its logits.
    """

    mass_layers: tuple[int, ...] = ()
    mass_by_head: bool = False
    state_layers: tuple[int, ...] = ()
    likeliest: bool = False


class Reading(NamedTuple):
    """What one segment asked for. The tensors are on the model's device, and empty where it asked for nothing."""

    entropy: Tensor  # [predicting], like the next two in float32 and in nats
    logprob: Tensor
    logsumexp: Tensor
    likeliest: Tensor  # int64 [predicting]
    candidate_logprob: Tensor  # [candidates]
    mass: Tensor  # float32 [mass_rows, N], or [mass_rows, layers, heads, N] by head; N is at least the prefix
    states: Tensor  # [state_rows, state_layers, hidden]


class Prompts(Protocol):
    """The B prompts in an engine's cache, padded on the left to P columns."""

    @property
    def ids(self) -> Tensor: ...  # [B, P], like the next two

    @property
    def present(self) -> Tensor: ...  # False on padding

    @property
    def is_image(self) -> Tensor: ...

    def cache_is_whole(self) -> bool:
        """False once a sliding window has dropped its first keys."""


class Engine(Protocol):
    """Runs segments through a model's decoder. It reads the cache in place and never writes to it."""

    @property
    def prompt(self) -> Prompts: ...

    @property
    def depth(self) -> int:
        """The number of decoder layers."""

    def run(self, segments: Sequence[Segment], options: PassOptions = ...) -> list[Reading]:
        """One reading for each segment, in order."""

    def refuse(self, reason: str) -> Exception:
        """The error for something about this model that cannot be scored."""
