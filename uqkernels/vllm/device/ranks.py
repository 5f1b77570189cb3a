"""What the ranks of a tensor-parallel engine do together in a side pass. One rank has nothing to exchange."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from uqkernels.errors import UnsupportedError


def summed(x: Tensor) -> Tensor:
    return get_tp_group().all_reduce(x) if x.numel() else x


def gathered(x: Tensor, dim: int) -> Tensor:
    return get_tp_group().all_gather(x, dim) if x.numel() else x


class PassFailed(Exception):
    """Every rank raises this at the same point, so the engine can go on. Its cause is the fault."""


class Faults:
    """A rank that left a pass at its fault would leave the others waiting in a collective. So it goes on with them."""

    def __init__(self) -> None:
        self._first: Exception | None = None

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """For a block with no collective in it. Its error is kept for `raise_together`."""
        try:
            yield
        except Exception as error:
            self._first = self._first or error

    def raise_together(self) -> None:
        """The ranks' hosts agree among themselves, with no wait for a device."""
        group, failed = get_tp_group(), torch.tensor([self._first is not None], dtype=torch.int32)
        if group.world_size > 1:
            torch.distributed.all_reduce(failed, group=group.cpu_group)
        if failed:
            raise PassFailed from self._first or UnsupportedError("scoring failed on another tensor-parallel rank")
