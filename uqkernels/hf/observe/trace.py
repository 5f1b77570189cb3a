"""Per-token statistics and attention sums for a batch of answers, with the engine that can replay them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.quantisation import rounding
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.passes import planning
from uqkernels.passes.packing import Cores
from uqkernels.passes.planning import PromptLayout
from uqkernels.passes.segments import PassOptions, Reading, Segment
from uqkernels.transfers import to_device, to_host

_NOTHING_MORE = PassOptions()
# In nats a token. In 16 bits, two correct passes differ by their rounding.
_CONTROL_TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}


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


def closing_step(
    engine: TransformersEngine,
    spec: CaptureSpec,
    layouts: Sequence[PromptLayout],
    answers: Sequence[Sequence[int]],
    last_tokens: Tensor | None = None,
) -> AnswerTotals:
    """Feed each answer's last token, which generation chose and never fed, for its attention and its states.

    With `last_tokens`, which are on the device, only the lengths of `answers` matter.
    """
    segments = []
    for layout, ids in zip(layouts, answers, strict=True):
        segment = planning.resume(layout, ids, range(len(ids) - 1, len(ids)))
        segments.append(replace(segment, mass_rows=[range(1)], state_rows=[0] if spec.detail else []))
    options = spec.pass_options(engine.anatomy)
    readings = engine.run(segments, options) if last_tokens is None else engine.feed(last_tokens, segments, options)
    return AnswerTotals.of(readings, 0, slice(1), engine.prompt.length)


@dataclass
class Trace:
    """B answers, padded on the right to T tokens. It holds on to the cache until it is dropped."""

    engine: TransformersEngine
    spec: CaptureSpec
    layouts: list[PromptLayout]  # each answer's prompt
    token_ids: list[list[int]]
    entropy: Tensor  # [B, T]
    logprob: Tensor  # [B, T]
    truncated: list[bool | None]  # None for an answer that was given
    prompt_states: Tensor | None  # [B, P, hidden], after `spec.prompt_layer` layers
    generated: bool  # whether the cache holds each answer's tokens too, except perhaps the last
    altered: bool  # whether the user's hooks or wrappers changed what the model computed
    _body: AnswerTotals  # over each answer's rows but its last
    _last: AnswerTotals
    _unfed: Sequence[int] = ()  # the answers whose last row is still missing from `_last`
    _host_totals: tuple[AnswerTotals, AnswerTotals] | None = None  # `_body` and `_last`, if the host has copies

    def __post_init__(self) -> None:
        recorded = self.engine.prompt
        self.anatomy.check_positions(recorded.positions, recorded.positions[..., -1:] + self.entropy.shape[1])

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

    @property
    def anatomy(self) -> Anatomy:
        return self.engine.anatomy

    @torch.no_grad()
    def sums(self, exact: bool) -> AnswerTotals:
        """Summed over each answer's tokens. Unless `exact`, the last is left out, if it is not the only one."""
        self._close(self._to_close(exact))
        return self._body.plus(self._last, self.lengths >= 1 if exact else self.lengths == 1)

    def mass_on_host(self, exact: bool) -> Tensor | None:
        """`sums(exact).mass` on the CPU, if that takes no wait for the device. Otherwise None."""
        if self._host_totals is None or self._to_close(exact):
            return None
        body, last = self._host_totals
        return body.plus(last, torch.tensor([exact or len(ids) == 1 for ids in self.token_ids], device="cpu")).mass

    def _to_close(self, exact: bool) -> list[int]:
        return [index for index in self._unfed if exact or len(self.token_ids[index]) == 1]

    def _close(self, answers: list[int]) -> None:
        if not answers:
            return
        layouts, token_ids = ([own[index] for index in answers] for own in (self.layouts, self.token_ids))
        closing = closing_step(self.engine, self.spec, layouts, token_ids)  # type: ignore[arg-type]
        # The other answers get -1, and so any row, which `plus` leaves out.
        rows = self._on_device([answers.index(i) if i in answers else -1 for i in range(len(self.token_ids))])
        self._last, self._host_totals = self._last.plus(closing.select(rows), rows >= 0), None
        self._unfed = [index for index in self._unfed if index not in answers]

    @torch.no_grad()
    def replay(
        self, core: Tensor, exact: bool, extra: Sequence[Segment] = (), options: PassOptions = _NOTHING_MORE
    ) -> Replayed:
        """Each token's statistics with the prompt's columns `core` [B, P] hidden. `extra` segments share the pass."""
        hidden = {index: columns for index, own in enumerate(core.cpu()) if (columns := own.nonzero()[:, 0].tolist())}
        if not exact and any(self.layouts[index].recurrent and self.layouts[index].image_end for index in hidden):
            raise self.anatomy.refuse(
                'cached replay, since its cache has no keys that can be reused: use replay="exact"'
            )
        replays = [planning.replay(self.layouts[i], self.token_ids[i], columns, exact) for i, columns in hidden.items()]
        controls = []
        if self.altered and (replays or extra):
            controls = [planning.control(*answer) for answer in zip(self.layouts, self.token_ids, strict=True)]
        readings = self.engine.run([*controls, *replays, *extra], options)
        if controls:
            self._check_controls(readings[: len(controls)])
        return self._replayed(list(hidden), readings[len(controls) :])

    @property
    def picks_cores(self) -> bool:
        """Whether `replay_picking` can run, and saves the host a wait."""
        text_follows = all(layout.image_end < layout.length for layout in self.layouts)
        return getattr(self.engine, "picks_cores", False) and text_follows and not self.altered

    @torch.no_grad()
    def replay_picking(
        self, mass: Tensor, ratio: float, extra: Sequence[Segment] = (), options: PassOptions = _NOTHING_MORE
    ) -> Replayed:
        """The cached `replay`, with the cores that `ops.topk_mask` picks from `mass` [B, P] inside the pass."""
        masked = [index for index, layout in enumerate(self.layouts) if layout.image_end and ratio]
        replays = [planning.replay(self.layouts[i], self.token_ids[i], (), exact=False) for i in masked]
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
        tolerance = _CONTROL_TOLERANCE.get(self.engine.prompt.autocast or rounding(self.anatomy.model), 1e-3)
        errors = []
        for control, entropy, logprob in zip(controls, self.entropy, self.logprob, strict=False):
            count = len(control.entropy)
            errors.append(
                torch.cat([control.entropy - entropy[:count], control.logprob - logprob[:count]]).abs().mean()
            )
        for error in to_host(*errors):
            if error > tolerance:
                raise self.anatomy.refuse(
                    "a hook or a wrapper that does not treat every token alike, or that has since been removed: "
                    "the answer's tokens get other logits when they are computed again. Make it act on all rows"
                )

    def masked(self, core: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
        """`entropy` and `logprob` with the prompt's columns `core` [B, P] hidden. May be called again."""
        return self.replay(core, exact)[:2]
