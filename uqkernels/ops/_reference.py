"""What the ops' plain PyTorch versions share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

PIECE = 1 << 24  # about the most elements in one temporary of an op's `pieces`

Random = Callable[..., Tensor]  # from a shape to seeded noise, on the device and in the dtype under test
Examples = Iterator[tuple[str, Callable[[str], Sequence[Any]]]]  # a name, and a call that takes a backend


def in_float32(op: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a caller's autocast from rounding the matrix products to 16 bits."""

    @functools.wraps(op)
    def run(first: Tensor, *rest: Any, **named: Any) -> Any:
        device = first.device.type
        available = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if available else contextlib.nullcontext():
            return op(first, *rest, **named)

    return run


def slices(start: int, stop: int, elements_each: int) -> list[slice]:
    step = max(1, PIECE // max(1, elements_each))
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
