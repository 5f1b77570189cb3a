"""Per-token statistics and attention sums for a batch of answers, with the engine that can replay them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.passes import planning
from uqkernels.passes.planning import PromptLayout
from uqkernels.passes.segments import PassOptions, Reading, Segment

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

    def __post_init__(self) -> None:
        recorded, sequences = self.engine.prompt, [layout.sequence for layout in self.layouts]
        self.prompt = PromptTokens(recorded.ids[sequences], recorded.present[sequences], recorded.is_image[sequences])
        longest = self.entropy.shape[1]
        self.tokens = recorded.ids.new_tensor([[*ids, *[0] * (longest - len(ids))] for ids in self.token_ids])
        self.lengths = recorded.ids.new_tensor(list(map(len, self.token_ids)))
        self.anatomy.check_positions(recorded.positions, recorded.positions[..., -1:] + longest)

    @property
    def anatomy(self) -> Anatomy:
        return self.engine.anatomy

    @torch.no_grad()
    def sums(self, exact: bool) -> AnswerTotals:
        """Summed over each answer's tokens. Unless `exact`, the last is left out, if it is not the only one."""
        self._close([index for index in self._unfed if exact or len(self.token_ids[index]) == 1])
        return self._body.plus(self._last, self.lengths >= 1 if exact else self.lengths == 1)

    def _close(self, answers: list[int]) -> None:
        """The closing step: feed the last token of `answers`, which generation chose and never fed."""
        if not answers:
            return
        segments = []
        for index in answers:
            ids = self.token_ids[index]
            segment = planning.resume(self.layouts[index], ids, range(len(ids) - 1, len(ids)))
            segments.append(replace(segment, mass_rows=[range(1)], state_rows=[0] if self.spec.detail else []))
        readings = dict(zip(answers, self.engine.run(segments, self.spec.pass_options(self.anatomy)), strict=True))
        every = range(len(self.token_ids))
        # The other answers get any reading, which `plus` leaves out.
        closing = AnswerTotals.of(
            [readings.get(i, readings[answers[0]]) for i in every], 0, slice(1), self.prompt.length
        )
        self._last = self._last.plus(closing, self.prompt.present.new_tensor([i in readings for i in every]))
        self._unfed = [index for index in self._unfed if index not in readings]

    @torch.no_grad()
    def replay(
        self, core: Tensor, exact: bool, extra: Sequence[Segment] = (), options: PassOptions = _NOTHING_MORE
    ) -> Replayed:
        """Each token's statistics with the prompt's columns `core` [B, P] hidden. `extra` segments share the pass."""
        hidden = {index: columns for index, own in enumerate(core.cpu()) if (columns := own.nonzero()[:, 0].tolist())}
        replays = [planning.replay(self.layouts[i], self.token_ids[i], columns, exact) for i, columns in hidden.items()]
        controls = []
        if self.altered and (replays or extra):
            controls = [planning.control(*answer) for answer in zip(self.layouts, self.token_ids, strict=True)]
        readings = self.engine.run([*controls, *replays, *extra], options)
        self._check_controls(readings[: len(controls)])
        readings = readings[len(controls) :]
        entropy, logprob = list(self.entropy), list(self.logprob)  # an answer with nothing hidden keeps these
        for index, reading in zip(hidden, readings, strict=False):
            entropy[index], logprob[index] = reading.entropy, reading.logprob
        return Replayed(pad_sequence(entropy, True), pad_sequence(logprob, True), readings[len(replays) :])

    def _check_controls(self, controls: Sequence[Reading]) -> None:
        """With nothing hidden, a side pass must give what was recorded. Hooks that depend on shapes make it differ."""
        tolerance = _CONTROL_TOLERANCE[self.engine.prompt.embeds.dtype]
        for control, entropy, logprob in zip(controls, self.entropy, self.logprob, strict=False):
            errors = torch.cat(
                [control.entropy - entropy[: len(control.entropy)], control.logprob - logprob[: len(control.entropy)]]
            )
            if errors.abs().mean() > tolerance:
                raise self.anatomy.refuse(
                    "a hook or a wrapper that does not treat every token alike, or that has since been removed: "
                    "the answer's tokens get other logits when they are computed again"
                )

    def masked(self, core: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
        """`entropy` and `logprob` with the prompt's columns `core` [B, P] hidden. May be called again."""
        return self.replay(core, exact)[:2]
