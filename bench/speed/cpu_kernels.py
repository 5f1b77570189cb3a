"""What the CPU kernel benchmarks share: cold inputs, baselines, and the rows of their result files."""

import functools
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import timing
from bench.intervals import ratio
from uqkernels.ops import _extension

# Inputs are taken in turn from this much memory, several times any last-level cache.
COLD_BYTES = 384 << 20
_READ_BYTES = 64 << 20

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def noise(*shape: int, dtype: torch.dtype = torch.float32, spread: float = 1.0) -> Tensor:
    """Normal noise, repeated after a prime number of values: drawing gigabytes takes longer than the timings."""
    values = (spread * torch.randn(1_000_003, generator=torch.Generator().manual_seed(sum(shape)))).to(dtype)
    count = math.prod(shape)
    return values.repeat(math.ceil(count / len(values)))[:count].view(shape)


@functools.cache
def _pool(dtype: torch.dtype) -> Tensor:
    return noise(2 * COLD_BYTES // dtype.itemsize, dtype=dtype)


def cold(*shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Tensors of one shape, enough that each has left the cache when its turn comes again."""
    count = math.prod(shape)
    copies = math.ceil(COLD_BYTES / (count * dtype.itemsize))
    return list(_pool(dtype)[: copies * count].view(copies, *shape))


def timed(work: Callable[[], object], calls: int = 1) -> Callable[[], float]:
    return lambda: timing.seconds(work, calls)


def in_turn(
    forms: Mapping[str, Callable[..., object]], inputs: list[Any], calls: int
) -> dict[str, Callable[[], float]]:
    """Contestants that draw their arguments from one cycle, so that none finds what another just read."""
    turns: Iterator[Any] = itertools.cycle(inputs)
    return {name: timed(lambda form=form: form(*next(turns)), calls) for name, form in forms.items()}


def plain_read() -> dict[str, Callable[[], float]]:
    """A contestant that measures the memory bandwidth beside the others."""
    pieces = _read_pieces()
    return {"read": timed(lambda: next(pieces).sum())}


@functools.cache
def _read_pieces() -> Iterator[Tensor]:
    return itertools.cycle(torch.ones(COLD_BYTES // _READ_BYTES, _READ_BYTES // 4))


def sdpa_forms(q: Tensor, kv_heads: int) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Attention of q [B, H, Q, D] to all keys, with no mass. Folding a group's heads into rows is often faster."""
    folded = q.reshape(len(q), kv_heads, -1, q.shape[3])
    forms = {"sdpa_folded": lambda k, v: F.scaled_dot_product_attention(folded, k, v)}
    if kv_heads < q.shape[1]:
        forms["sdpa_gqa"] = lambda k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return forms


def entropy_formula(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`token_stats` as one writes it in PyTorch, less the guard against -inf."""
    logits = logits.float()
    lse = logits.logsumexp(-1, keepdim=True)
    logp = logits - lse
    return -(logp.exp() * logp).sum(-1), logp.gather(1, targets[:, None])[:, 0], lse[:, 0]


def compare(rounds: Mapping[str, Sequence[float]], bytes_read: int | None = None) -> dict[str, Any]:
    """Ours against the fastest other contestant, and against the bandwidth of `plain_read`."""
    times = {name: statistics.median(own) for name, own in rounds.items() if name != "read"}
    baseline = min((name for name in times if name != "ours"), key=times.__getitem__)
    speedup = ratio(rounds[baseline], rounds["ours"])
    row = {"seconds": times, "baseline": baseline, "speedup": speedup.value, "speedup_interval": speedup[1:]}
    if bytes_read is not None:
        share = ratio([seconds * bytes_read / _READ_BYTES for seconds in rounds["read"]], rounds["ours"])
        bandwidth = _READ_BYTES / statistics.median(rounds["read"])
        row |= {"bandwidth_gb_s": bandwidth / 1e9, "bandwidth_share": share.value, "share_interval": share[1:]}
    return row


def record(op: str, case: str, figures: Mapping[str, Any], dtype: str = "float32") -> None:
    """Replace one case of the results, so that the cases can be run a few at a time."""
    path = timing.RESULTS / "cpu_kernels.json"
    cases = json.loads(path.read_text())["cases"] if path.exists() else {}
    rounded = json.loads(
        json.dumps({"op": op, "dtype": dtype, **figures}), parse_float=lambda text: float(f"{float(text):.4g}")
    )
    cases[f"{op}, {dtype}, {case}"] = rounded
    timing.save("cpu_kernels", {"instruction_set": _extension.instruction_set(), "cases": cases})
