"""The decoder passes that follow generation: closing step, teacher-forced reading, and replay.

Each runs the model's own decoder on a few rows, at their original positions and with no cache. A tap puts
the cached keys in front of each layer's new ones, so the caller's cache is only ever read.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels import ops
from uqkernels.hf.backend import TAP, Call, merge
from uqkernels.hf.engine.linear import Products, few_row_products
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.observe import caches, hooks
from uqkernels.hf.observe.capture_spec import AnswerTotals, CaptureSpec, sum_states
from uqkernels.hf.observe.prompt import RecordedPrompt


class _NothingLeftToWatch(Exception):
    """Ends a closing step after the last watched layer."""


@dataclass
class _Pass:
    """The tap of one pass. Its N key slots are L cached columns, then the pass's own Q rows."""

    prompt: RecordedPrompt
    depth: int
    inputs: dict[str, Any]  # the decoder's
    past: Callable[[int], tuple[Tensor, Tensor, int]]  # layer -> keys, values and the first one's column
    key_mask: Tensor | None  # [B, N]
    columns: Tensor  # int32 [B, N]
    blocks: Tensor | None  # [B, N]
    spec: CaptureSpec | None = None
    gathered: Sequence[tuple[Tensor, Tensor | None]] = ()  # mass, and the row weights that feed it
    stop_early: bool = False
    unread: int = 0  # the first rows, which are there for their keys and values alone
    products: Products | None = None

    @contextlib.contextmanager
    def running(self, decoder: nn.Module) -> Iterator[None]:
        with few_row_products(decoder) as self.products:
            yield

    def enter_decoder(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return (), {**self.inputs, TAP: self}

    def attend(self, call: Call) -> Tensor:
        layer = call.layer
        assert layer is not None  # checked at the prefill
        if layer == self.depth - 1 and self.products is not None:
            # Nothing after the last attention mixes rows.
            self.products.unread = (len(call.q), call.q.shape[2], self.unread)
        (k, v, first), pattern = self.past(layer), self.prompt.masks[layer]
        plain = self.spec is None and pattern.window is None and self.blocks is None
        # A GPU keeps the copy: avoiding it takes more launches, and that trade has not been timed.
        if plain and k.is_cpu and k.shape[2] > call.k.shape[2]:
            return self._attend_in_place(call, k, v, first)
        if k.shape[2]:
            call = replace(call, k=torch.cat([k, call.k], dim=2), v=torch.cat([v, call.v], dim=2))
        keys = call.k.shape[2]
        mask = Mask(
            (len(call.q), 1, call.q.shape[2], keys),
            call.q.dtype,
            call.q.device,
            key_mask=None if self.key_mask is None else self.key_mask[:, first:],
            window=pattern.window,
            positions=None if pattern.window is None else self.columns[:, first:],
            blocks=None if pattern.blocks is None else self.blocks,
            window_binds_blocks=pattern.window_binds_blocks,
        )
        call = replace(call, mask=mask)
        if self.spec is None or layer not in self.spec.layers:
            return call.run()
        for mass, weight in self.gathered:
            out = call.run(self.spec.slots(mass, layer, first, keys), weight)
        if self.stop_early and layer == self.spec.layers[-1]:
            raise _NothingLeftToWatch
        return out

    def _attend_in_place(self, call: Call, k: Tensor, v: Tensor, first: int) -> Tensor:
        """The cached keys are read where they lie, and the hidden ones not at all."""
        edge = first + k.shape[2]
        before, own = (None, None) if self.key_mask is None else (self.key_mask[:, first:edge], self.key_mask[:, edge:])
        options: dict[str, Any] = {"scale": call.scale, "softcap": call.softcap, "return_lse": True}
        return merge(
            ops.attention(call.q, k, v, key_mask=before, causal=False, **options),
            ops.attention(call.q, call.k, call.v, key_mask=own, sinks=call.sinks, **options),
        )


def _pack(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The True columns of `chosen` [B, P], in order and padded on the left: columns [B, Q], and which are real."""
    count = int(chosen.sum(1).max())
    columns = chosen.to(torch.uint8).argsort(dim=1, stable=True)[:, chosen.shape[1] - count :]
    return columns, chosen.gather(1, columns)


def _first(chosen: Tensor) -> Tensor:
    """[B, 1]: each row's first True column, or P."""
    return (chosen.cumsum(1) == 0).sum(1, keepdim=True)


@dataclass(frozen=True)
class Passes:
    anatomy: Anatomy
    prompt: RecordedPrompt
    tokens: Tensor  # [B, T]: the answers, padded on the right
    lengths: Tensor  # [B]

    def _answer_rows(self, short_by: int = 0) -> Tensor:
        steps = torch.arange(self.tokens.shape[1] - short_by, device=self.tokens.device)
        return steps < self.lengths[:, None] - short_by

    def _plan(self, reused: Tensor, fresh: Tensor, visible: Tensor, answer: Tensor, answer_start: int = 0) -> _Pass:
        """A pass over the prompt's `fresh` columns [B, P] and the answer's tokens from `answer_start` on.

        `reused` [B, L] are the cached columns that it sees, `visible` [B, P] the fresh columns that it sees,
        and `answer` [B, count] tells answer tokens from padding.
        """
        prompt, (batch, cached), count = self.prompt, reused.shape, answer.shape[1]
        columns, real = _pack(fresh)
        embeds = self.anatomy.model.get_input_embeddings()(self.tokens[:, answer_start : answer_start + count])
        inputs = prompt.decoder_inputs(columns, embeds.to(prompt.embeds.dtype), answer_start)
        own = torch.cat([real & visible.gather(1, columns), answer], dim=1)
        # Attention takes its mask from the tap; recurrent layers read this one.
        inputs.update(attention_mask=own, use_cache=False)

        every = torch.arange(prompt.length + answer_start + count, device=columns.device).expand(batch, -1)
        slots = torch.cat([every[:, :cached], columns, every[:, every.shape[1] - count :]], dim=1)
        blocks = prompt.blocks()
        if blocks is not None and ((prompt.at(blocks, columns) >= 0) & real).any():
            blocks = prompt.at(F.pad(blocks[:, : prompt.length], (0, count), value=-1), slots)
        else:
            blocks = None
        key_mask = torch.cat([reused, own], dim=1)

        def past(layer: int) -> tuple[Tensor, Tensor, int]:
            if cached > prompt.length:
                return caches.stored(prompt.cache, layer, cached, prompt.rows)
            return (*prompt.keys(layer, cached), 0)

        return _Pass(
            prompt, self.anatomy.depth, inputs, past, None if key_mask.all() else key_mask, slots.int(), blocks
        )

    def _decode(self, plan: _Pass) -> Any:
        with plan.running(self.anatomy.decoder):
            return self.anatomy.decoder(**plan.inputs, **{TAP: plan})

    def _predict(self, plan: _Pass, rows: int, targets: Tensor) -> tuple[ops.TokenStats, Any]:
        """Run `plan`. Its last `rows` rows predict `targets` [B, <= rows]. Also returns the hidden states."""
        head, count = self.anatomy.plain_head(), targets.shape[1]
        if head is not None:
            output = self._decode(plan)
            hidden = output.last_hidden_state[:, -rows:][:, :count].to(head.weight.dtype)
            return ops.linear_token_stats(hidden, head.weight, targets, bias=head.bias), output.hidden_states
        # The outer model only has to reach its decoder, where the hook swaps in `plan.inputs`.
        # Its class's forward is called, since the instance's may be compiled for decoding.
        model = self.anatomy.model
        outer = {name: plan.inputs[name] for name in ("inputs_embeds", "position_ids", "attention_mask")}
        with hooks.installed(self.anatomy), plan.running(self.anatomy.decoder):
            output = type(model).forward(model, **outer, use_cache=False, logits_to_keep=rows, **{TAP: plan})
        return ops.token_stats(output.logits[:, -rows:][:, :count], targets), output.hidden_states

    def _new_mass(self, spec: CaptureSpec, plan: _Pass) -> Tensor:
        shape = spec.mass_shape(self.anatomy, *plan.columns.shape)
        return torch.zeros(shape, dtype=torch.float32, device=self.tokens.device)

    def close(self, spec: CaptureSpec) -> AnswerTotals:
        """Feed the last column of `tokens`, which generation chose and never fed, against the whole cache."""
        prompt, fed = self.prompt, self.tokens.shape[1] - 1
        reused = F.pad(prompt.present, (0, fed), value=True)
        one = torch.ones_like(reused[:, :1])
        plan = self._plan(reused, torch.zeros_like(prompt.present), prompt.present, one, fed)
        if self.anatomy.recurrent:
            plan.inputs.update({CACHE: caches.fork_states(self.anatomy, prompt.cache, prompt.rows), "use_cache": True})
        mass = self._new_mass(spec, plan)
        plan.spec, plan.gathered, plan.stop_early = spec, [(mass, None)], not spec.detail
        plan.inputs["output_hidden_states"] = spec.detail
        states = None
        with contextlib.suppress(_NothingLeftToWatch):
            states = sum_states(self._decode(plan).hidden_states, one)
        return AnswerTotals(mass[..., : prompt.length], states)

    def read(self, spec: CaptureSpec) -> tuple[ops.TokenStats, AnswerTotals, AnswerTotals]:
        """Feed whole answers after their prompts.

        Returns the statistics of each token but the first, the sums over all rows but the last, and the last's.
        """
        present, answer = self.prompt.present, self._answer_rows()
        if self.anatomy.recurrent:
            plan = self._plan(present[:, :0], torch.ones_like(present), present, answer)
        else:
            plan = self._plan(present, torch.zeros_like(present), present, answer)
        before = plan.inputs["attention_mask"].shape[1] - answer.shape[1]
        body = F.pad(self._answer_rows(short_by=1), (before, 1))
        parts = (body, F.pad(answer, (before, 0)) & ~body)
        plan.spec, plan.gathered = spec, [(self._new_mass(spec, plan), rows.float()) for rows in parts]
        plan.inputs["output_hidden_states"] = spec.detail
        stats, states = self._predict(plan, answer.shape[1], self.tokens[:, 1:])
        body_sums, last_sums = (
            AnswerTotals(mass[..., : self.prompt.length], sum_states(states, rows) if spec.detail else None)
            for (mass, _), rows in zip(plan.gathered, parts, strict=True)
        )
        return stats, body_sums, last_sums

    def replay(self, core: Tensor, exact: bool) -> ops.TokenStats:
        """Each answer token's statistics, [B, T], with the prompt's columns `core` [B, P] hidden."""
        prompt = self.prompt
        column = torch.arange(prompt.length, device=core.device)
        visible = prompt.present & ~core
        if self.anatomy.recurrent:
            start = torch.zeros_like(self.lengths)[:, None]
            fresh = torch.ones_like(core)
        else:
            start = self._restart(core) if exact else prompt.length - _first(prompt.is_image.flip(1))
            # The prompt's last row predicts the first token, so it is computed even when it is hidden.
            start = torch.where(core.any(1, keepdim=True), start, prompt.length).clamp(max=prompt.length - 1)
            fresh = (visible & (column >= start)) | (column == prompt.length - 1)
        reused = (visible & (column < start))[:, : int(start.max())]
        plan = self._plan(reused, fresh, visible, self._answer_rows(short_by=1))
        plan.unread = plan.inputs["attention_mask"].shape[1] - self.tokens.shape[1]
        return self._predict(plan, self.tokens.shape[1], self.tokens)[0]

    def _restart(self, core: Tensor) -> Tensor:
        """[B, 1]: the first column that has seen the core, which is its block's start where blocks see both ways."""
        start, blocks = _first(core), self.prompt.blocks()
        if blocks is None:
            return start
        blocks = self.prompt.at(blocks, torch.arange(core.shape[1], device=core.device)[None])
        own = blocks.gather(1, start.clamp(max=core.shape[1] - 1))
        return torch.minimum(start, _first((blocks == own) & (own >= 0)))
