"""`token_stats` against the copy bandwidth, and `linear_token_stats` against a product followed by it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.gpu.rig import Measurements, Rig, check
from uqkernels import ops


def formula(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logsumexp = logits.logsumexp(-1, keepdim=True)
    logp = logits - logsumexp
    return -(logp.exp() * logp).sum(-1), logp.gather(1, targets[:, None])[:, 0], logsumexp[:, 0]


def _some_rows(rows: int) -> slice:
    """Up to 64 rows for the float64 check, the last among them."""
    step = -(-rows // 64)
    return slice((rows - 1) % step, rows, step)


def _token_stats(
    rig: Rig, rows: int, vocabulary: int, dtype: torch.dtype, target: float | None = None, compiled: bool = False
) -> dict[str, Any]:
    logits = rig.randn(rows, vocabulary, dtype=dtype).mul_(4)
    targets = torch.randint(vocabulary, (rows,), device=rig.device)
    ours, some = partial(ops.token_stats, backend="triton"), _some_rows(rows)
    error = check([x[some] for x in ours(logits, targets)], formula(logits[some].double(), targets[some]), 1e-5)
    baseline = torch.compile(formula, backend=rig.pick("inductor", "aot_eager")) if compiled else formula
    baseline(logits, targets)
    inputs = rig.copies(logits, targets)
    timers = {"ours": rig.graphed(ours, inputs)}
    # At the largest size a launch is nothing beside the work, and a graph would pin 20 GB of temporaries.
    timers["pytorch"] = rig.eager(partial(baseline, logits, targets)) if target else rig.graphed(baseline, inputs)
    times = rig.race(timers, rounds=5)
    share = logits.nbytes / times["ours"] / rig.copy_bandwidth
    result = {"seconds": times, "speedup": times["pytorch"] / times["ours"], "share_of_copy_bandwidth": share}
    if target:
        result.update(target=target, met=rig.verdict(share >= target))
    return {**result, "relative_error": error}


def _linear(rig: Rig, rows: int, depth: int, vocabulary: int) -> dict[str, Any]:
    hidden, weight = rig.randn(rows, depth), rig.randn(vocabulary, depth).mul_(3 * depth**-0.5)
    targets, some = torch.randint(vocabulary, (rows,), device=rig.device), _some_rows(rows)
    contestants = {
        "ours": partial(ops.linear_token_stats, hidden, weight, targets, backend="triton"),
        "unfused": lambda: ops.token_stats(F.linear(hidden, weight), targets, backend="triton"),
    }
    exact = formula(F.linear(hidden[some].double(), weight.double()), targets[some])
    error = check([x[some] for x in contestants["ours"]()], exact, 1e-4)
    times = rig.race({name: rig.graphed(work) for name, work in contestants.items()}, rounds=5)
    return {
        "seconds": times,
        "speedup": times["unfused"] / times["ours"],
        "share_of_copy_bandwidth": weight.nbytes / times["ours"] / rig.copy_bandwidth,
        "peak_bytes": {name: rig.peak_bytes(work) for name, work in contestants.items()},
        "relative_error": error,
    }


def measurements(rig: Rig) -> Measurements:
    yield "copy", lambda: {"bytes_per_second": rig.copy_bandwidth}
    large = (*rig.pick((8192, 151936), (3, 1000)), torch.bfloat16)
    yield "token_stats {}x{} {}".format(*large), partial(_token_stats, rig, *large, target=0.9)
    shapes = [(1, 151936, torch.bfloat16), (32, 32001, torch.bfloat16), (128, 151936, torch.float32)]
    for shape in rig.pick(shapes, [(1, 2001, torch.float32)]):
        yield "token_stats {}x{} {}".format(*shape), partial(_token_stats, rig, *shape)
    for sizes in rig.pick([(32, 4096, 32064), (32, 3584, 151936), (1024, 3584, 151936)], [(3, 64, 200)]):
        yield "linear_token_stats {}x{}x{}".format(*sizes), partial(_linear, rig, *sizes)
    # Last, since compiling the baseline may use up the step's time.
    yield "token_stats beside torch.compile", partial(_token_stats, rig, *large, target=0.9, compiled=True)
