"""The tap that takes over a decoder's attention for a pass of packed rows: a decode step, or a side pass."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from uqkernels.engine.cache import KeyCache
from uqkernels.engine.rows import Rows
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.models.anatomy import Anatomy


class NothingLeftToCompute(Exception):
    """Ends a pass that wants only attention, after the last layer that it wants it from."""


class RowsTap:
    """Stores each layer's new keys in the loop's cache, and answers its attention from there.

    It reads only tensors, so it can be captured in a CUDA graph. `PassTap` extends it to transformers' own caches.

    Args:
        inputs: the decoder's arguments.
        cache: where the rows' keys are kept, or None if they are not.
        masses: each layer's place in the mass, or None.
        windows: each layer's sliding window, or 0.
        stop_after: the layer whose attention ends the pass, if it wants nothing else.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        inputs: Mapping[str, Any],
        cache: KeyCache | None,
        rows: Rows,
        masses: Sequence[Tensor | None],
        windows: Sequence[int] = (),
        stop_after: int | None = None,
    ) -> None:
        self.inputs, self._anatomy, self._cache, self._rows = inputs, anatomy, cache, rows
        self._masses, self._windows, self._stop_after = masses, windows, stop_after
        self._slots = rows.slots if cache is None else rows.slots.clamp(min=0).long()

    def run(self) -> Any:
        """The decoder's output."""
        return self._anatomy.decoder(**self.inputs, **{TAP: self})

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """When the pass goes through the outer model, what that hands to its decoder is replaced."""
        states = kwargs.get("output_hidden_states") or self.inputs.get("output_hidden_states", False)
        return (), {**self.inputs, "output_hidden_states": states, TAP: self}

    def attend(self, call: Call) -> Tensor:
        layer = call.layer
        assert layer is not None  # checked at the prefill
        if self._cache is not None and layer not in self._anatomy.shared_keys:
            self._cache.store(layer, self._slots, call.k[0], call.v[0])
        out = self._attend(call, layer)
        if layer == self._stop_after:
            raise NothingLeftToCompute
        return out

    def _attend(self, call: Call, layer: int) -> Tensor:
        assert self._cache is not None
        pages = self._cache.pages(self._anatomy.shared_keys.get(layer, layer))
        return attend_rows(call, self._rows, pages, self._masses[layer], self._windows[layer] or None)


def attend_rows(
    call: Call, rows: Rows, cached: tuple[Tensor, Tensor], mass: Tensor | None, window: int | None
) -> Tensor:
    """[1, H, T, D]: the attention of a layer's `call`, whose one sequence is all the rows end to end."""
    q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
    out = rows.attend(q, k, v, cached, mass, scale=call.scale, window=window, softcap=call.softcap, sinks=call.sinks)
    return out.transpose(0, 1)[None]
