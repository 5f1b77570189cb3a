"""`topk_mask` and `beam_rerank` beside their vectorised PyTorch versions, in CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.gpu.rig import Measurements, Rig
from uqkernels import ops


def _compare(rig: Rig, op: Callable[..., Any], *args: Any) -> dict[str, Any]:
    ours, theirs = (partial(op, *args, backend=name) for name in ("triton", "reference"))
    torch.testing.assert_close(ours(), theirs())
    times = rig.race({"ours": rig.graphed(ours), "pytorch": rig.graphed(theirs)})
    return {"seconds": times, "speedup": times["pytorch"] / times["ours"]}


def _topk(rig: Rig, batch: int, keys: int) -> dict[str, Any]:
    scores = torch.rand(batch, keys, device=rig.device)
    return _compare(rig, ops.topk_mask, scores, torch.rand_like(scores) < 0.9, 0.6)


def _rerank(rig: Rig, batch: int, reduce: str) -> dict[str, Any]:
    confidence = torch.rand(batch, 25, 20, device=rig.device)
    spans = torch.where(torch.rand_like(confidence) < 0.3, torch.arange(20, device=rig.device) // 3, -1).int()
    return _compare(rig, ops.beam_rerank, confidence, spans, 0.3, reduce)


def measurements(rig: Rig) -> Measurements:
    for shape in rig.pick([(1, 605), (32, 4061), (1, 100_000)], [(1, 605)]):
        yield "topk_mask {}x{}".format(*shape), partial(_topk, rig, *shape)
    for batch in rig.pick((1, 32), (1,)):
        for reduce in ("min", "mean"):
            yield f"beam_rerank {batch}x25x20 {reduce}", partial(_rerank, rig, batch, reduce)
