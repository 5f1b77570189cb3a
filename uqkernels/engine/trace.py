"""Per-token statistics and attention sums for a batch of answers, with the engine that can replay them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels.engine import planning
from uqkernels.engine.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.engine.packing import Cores
from uqkernels.engine.planning import PromptLayout
from uqkernels.engine.segments import Engine, PassOptions, Reading, Segment
from uqkernels.engine.transfers import to_device, to_host

_NOTHING_MORE = PassOptions()


class PromptTokens(NamedTuple):
    """The prompt of each of B answers, padded on the left to P columns."""

    ids: Tensor  # [B, P]
    present: Tensor  # bool [B, P], False on padding
    is_image: Tensor  # bool [B, P]

    @property
    def length(self) -> int:
        return self.ids.shape[1]


class Replayed(NamedTuple):
    entropy: Tensor  # [B, T]
    logprob: Tensor  # [B, T]
    extra: list[Reading]  # of the other segments that shared the pass


@runtime_checkable
class CorePicker(Protocol):
    """An engine that can pick the cores on the device, inside the pass that hides them."""

    @property
    def picks_cores(self) -> bool:
        """Whether that saves the host a wait."""

    def run_hiding(self, cores: Cores, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run`, with a core hidden from each of the first segments."""


def closing_segments(
    spec: CaptureSpec, layouts: Sequence[PromptLayout], answers: Sequence[Sequence[int]]
) -> list[Segment]:
    """Each answer's last token, which generation chose and never fed, for its attention and its states."""
    last = (planning.resume(own, ids, range(len(ids) - 1, len(ids))) for own, ids in zip(layouts, answers, strict=True))
    return [replace(segment, mass_rows=[range(1)], state_rows=[0] if spec.detail else []) for segment in last]


@dataclass
class Trace:
    """B answers, padded on the right to T tokens. It holds on to the cache until it is dropped."""

    engine: Engine
    spec: CaptureSpec
    layouts: list[PromptLayout]  # each answer's prompt
    token_ids: list[list[int]]
    entropy: Tensor  # [B, T]
    logprob: Tensor  # [B, T]
    truncated: list[bool | None]  # None for an answer that was given
    prompt_states: Tensor | None  # [B, P, hidden], after `spec.prompt_layer` layers
    generated: bool  # whether the cache holds each answer's tokens too, except perhaps the last
    # If the user's hooks or wrappers changed what the model computed, a side pass is first held to what was recorded.
    control_tolerance: float | None  # in nats a token
    body: AnswerTotals  # over each answer's rows but its last
    last: AnswerTotals
    unfed: Sequence[int] = ()  # the answers whose last row is still missing from `last`
    host_totals: tuple[AnswerTotals, AnswerTotals] | None = None  # `body` and `last`, if the host has copies

    @functools.cached_property
    def prompt(self) -> PromptTokens:
        recorded, sequences = self.engine.prompt, self._on_device([layout.sequence for layout in self.layouts])
        return PromptTokens(recorded.ids[sequences], recorded.present[sequences], recorded.is_image[sequences])

    @functools.cached_property
    def host_prompt(self) -> PromptTokens:
        """`prompt` on the CPU."""
        return PromptTokens(*to_host(*self.prompt))

    @functools.cached_property
    def tokens(self) -> Tensor:
        """[B, T], padded with 0."""
        return self._on_device([[*ids, *[0] * (self.entropy.shape[1] - len(ids))] for ids in self.token_ids])

    @functools.cached_property
    def lengths(self) -> Tensor:
        return self._on_device(list(map(len, self.token_ids)))

    def _on_device(self, values: list[Any]) -> Tensor:
        return to_device(values, self.engine.prompt.ids.device)

    @torch.no_grad()
    def sums(self, exact: bool) -> AnswerTotals:
        """Summed over each answer's tokens. Unless `exact`, the last is left out, if it is not the only one."""
        self._close(self._to_close(exact))
        return self.body.plus(self.last, self.lengths >= 1 if exact else self.lengths == 1)

    def mass_on_host(self, exact: bool) -> Tensor | None:
        """`sums(exact).mass` on the CPU, if that takes no wait for the device. Otherwise None."""
        if self.host_totals is None or self._to_close(exact):
            return None
        body, last = self.host_totals
        return body.plus(last, torch.tensor([exact or len(ids) == 1 for ids in self.token_ids], device="cpu")).mass

    def _to_close(self, exact: bool) -> list[int]:
        return [index for index in self.unfed if exact or len(self.token_ids[index]) == 1]

    def _close(self, answers: list[int]) -> None:
        if not answers:
            return
        segments = closing_segments(self.spec, [self.layouts[i] for i in answers], [self.token_ids[i] for i in answers])
        readings = self.engine.run(segments, self.spec.pass_options(self.engine.depth))
        closing = AnswerTotals.of(readings, 0, slice(1), self.engine.prompt.ids.shape[1])
        # The other answers get -1, and so any row, which `plus` leaves out.
        rows = self._on_device([answers.index(i) if i in answers else -1 for i in range(len(self.token_ids))])
        self.last, self.host_totals = self.last.plus(closing.select(rows), rows >= 0), None
        self.unfed = [index for index in self.unfed if index not in answers]

    @torch.no_grad()
    def replay(
        self, core: Tensor, exact: bool, extra: Sequence[Segment] = (), options: PassOptions = _NOTHING_MORE
    ) -> Replayed:
        """Each token's statistics with the prompt's columns `core` [B, P] hidden. `extra` segments share the pass."""
        hidden = {index: columns for index, own in enumerate(core.cpu()) if (columns := own.nonzero()[:, 0].tolist())}
        if not exact and any(self.layouts[index].recurrent and self.layouts[index].image_end for index in hidden):
            raise self.engine.refuse(
                'cached replay, since its cache has no keys that can be reused: use replay="exact"'
            )
        replays = [planning.replay(self.layouts[i], self.token_ids[i], columns, exact) for i, columns in hidden.items()]
        controls = []
        if self.control_tolerance is not None and (replays or extra):
            controls = [planning.control(*answer) for answer in zip(self.layouts, self.token_ids, strict=True)]
        readings = self.engine.run([*controls, *replays, *extra], options)
        if controls:
            self._check_controls(readings[: len(controls)])
        return self._replayed(list(hidden), readings[len(controls) :])

    @property
    def picks_cores(self) -> bool:
        """Whether `replay_picking` can run, and saves the host a wait."""
        text_follows = all(layout.image_end < layout.length for layout in self.layouts)
        picks = isinstance(self.engine, CorePicker) and self.engine.picks_cores
        return picks and text_follows and self.control_tolerance is None

    @torch.no_grad()
    def replay_picking(
        self, mass: Tensor, ratio: float, extra: Sequence[Segment] = (), options: PassOptions = _NOTHING_MORE
    ) -> Replayed:
        """The cached `replay`, with the cores that `ops.topk_mask` picks from `mass` [B, P] inside the pass."""
        masked = [index for index, layout in enumerate(self.layouts) if layout.image_end and ratio]
        replays = [planning.replay(self.layouts[i], self.token_ids[i], (), exact=False) for i in masked]
        assert isinstance(self.engine, CorePicker)
        rows = to_device(masked, mass.device, torch.int64)
        cores = Cores(mass[rows], self.prompt.is_image[rows], ratio)
        return self._replayed(masked, self.engine.run_hiding(cores, [*replays, *extra], options))

    def _replayed(self, masked: Sequence[int], readings: list[Reading]) -> Replayed:
        entropy, logprob = list(self.entropy), list(self.logprob)  # an answer with nothing hidden keeps these
        for index, reading in zip(masked, readings, strict=False):
            entropy[index], logprob[index] = reading.entropy, reading.logprob
        return Replayed(pad_sequence(entropy, True), pad_sequence(logprob, True), readings[len(masked) :])

    def _check_controls(self, controls: Sequence[Reading]) -> None:
        """With nothing hidden, a side pass must give what was recorded. Hooks that depend on shapes make it differ."""
        assert self.control_tolerance is not None
        errors = []
        for control, entropy, logprob in zip(controls, self.entropy, self.logprob, strict=False):
            count = len(control.entropy)
            errors.append(
                torch.cat([control.entropy - entropy[:count], control.logprob - logprob[:count]]).abs().mean()
            )
        for error in to_host(*errors):
            if error > self.control_tolerance:
                raise self.engine.refuse(
                    "a hook or a wrapper that does not treat every token alike, or that has since been removed: "
                    "the answer's tokens get other logits when they are computed again. Make it act on all rows"
                )

    def masked(self, core: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
        """`entropy` and `logprob` with the prompt's columns `core` [B, P] hidden. May be called again."""
        return self.replay(core, exact)[:2]
