"""`token_stats`: entropy, log-probability and log-sum-exp in one read of the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nan

from uqkernels.errors import InputError
from uqkernels.ops import _checks, _dispatch, _extension, _library
from uqkernels.ops._checks import as_rows
from uqkernels.ops._dispatch import check_name
from uqkernels.ops._extension import DTYPES
from uqkernels.ops._reference import Examples, Random, slices


class TokenStats(NamedTuple):
    """Statistics of each row's softmax, as float32 and in nats. `logprob` is None when no targets were given."""

    entropy: Tensor
    logprob: Tensor | None
    logsumexp: Tensor


def as_stats(values: tuple[Tensor, ...], shape: torch.Size, targets: Tensor | None) -> TokenStats:
    entropy, logprob, logsumexp = values
    return TokenStats(entropy.view(shape), None if targets is None else logprob.view(shape), logsumexp.view(shape))


def token_stats(logits: Tensor, targets: Tensor | None = None, *, backend: str | None = None) -> TokenStats:
    """Compute the entropy, the `targets`' log-probability and the log-sum-exp in one read of `logits` [..., V].

    A logit of -inf is a probability of zero. A target outside the vocabulary gives a NaN `logprob`.
    """
    if stats := _library.direct("try_token_stats", backend, logits, targets):
        return TokenStats(*stats)
    check_name(backend)
    values = operator(backend, *as_rows("logits", logits, targets))
    return as_stats(values, logits.shape[:-1], targets)


def check(logits: Tensor, targets: Tensor | None) -> None:
    _checks.leading("logits", logits, "rows", "V")
    _checks.matches("targets", targets, logits, torch.int64, logits.shape[:1])
    if logits.shape[1] == 0:
        raise InputError("the vocabulary is empty")


def outputs(backend: str | None, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], dtype=torch.float32) for _ in range(3))


@_library.operator("(str? backend, Tensor logits, Tensor? targets) -> (Tensor, Tensor, Tensor)", outputs)
def operator(backend: str | None, logits: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
    check(logits, targets)
    if len(logits) == 0:
        return outputs(backend, logits)
    return _dispatch.run("token_stats", backend, logits, targets)


def reference(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """[R, V] and int64 [R] -> entropy, logprob (NaN with no targets) and logsumexp, float32 [R] each."""
    logits = logits.float()
    # Not `log_softmax`: its running sum costs 2e-4 nats of entropy on a vocabulary of 262144.
    shifted = logits - logits.amax(-1, keepdim=True)
    logp = shifted - shifted.logsumexp(-1, keepdim=True)
    entropy = torch.special.entr(logp.exp()).sum(-1)
    if targets is None:
        return entropy, torch.full_like(entropy, nan), logits.logsumexp(-1)
    inside = targets.clamp(0, logits.shape[1] - 1)
    logprob = torch.where(inside == targets, logp.gather(1, inside[:, None])[:, 0], nan)
    return entropy, logprob, logits.logsumexp(-1)


def cpu(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
    stats = outputs(None, logits)
    _extension.kernels.token_stats(logits, targets, *stats, DTYPES[logits.dtype], torch.get_num_threads())
    return stats


def joined(pieces: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def pieces(logits: Tensor, targets: Tensor | None) -> tuple[Tensor, ...]:
    parts = slices(0, len(logits), logits.shape[1])
    return joined([reference(logits[part], None if targets is None else targets[part]) for part in parts])


def examples(random: Random) -> Examples:
    logits = random(3, 32001) * 4
    targets = torch.tensor([0, 7, 32000], device=logits.device)
    yield "token_stats", lambda backend: token_stats(logits, targets, backend=backend)
