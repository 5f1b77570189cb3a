"""Launches a side pass on this rank's device. After the warm-up, only `Adapters.select` waits for the device."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.segments import PassOptions
from uqkernels.engine.transfers import Fetch
from uqkernels.ops import _dispatch
from uqkernels.vllm import refusals
from uqkernels.vllm.device import ranks
from uqkernels.vllm.device.adapters import Adapters
from uqkernels.vllm.device.attention import PassAttention, compile_kernels, trial_pass
from uqkernels.vllm.device.compiled import CompiledCalls, ModelCall
from uqkernels.vllm.device.decoder import Decoder
from uqkernels.vllm.jobs import reason
from uqkernels.vllm.side_pass import LOGIT_ROWS, PassLimits, PassOutcome, PassValues, SidePass


class PassRunner:
    def __init__(self, decoder: Decoder, calls: CompiledCalls, adapters: Adapters, vllm_config: Any) -> None:
        self.decoder, self._calls, self._adapters = decoder, calls, adapters
        self._limits, self._alone = PassLimits(vllm_config), vllm_config.parallel_config.tensor_parallel_size == 1
        self._shows_states = False

    def warm_up(self) -> None:
        """Compiles our kernels, and runs the model once, so that one that cannot be scored fails now."""
        caches = self.decoder.caches
        with self._adapters.bypassed():
            self._shows_states = self.decoder.shows_states()
        if _dispatch.is_gpu(self.decoder.device):
            compile_kernels(caches, max(self._limits.longest_segment, self._limits.step_rows))
        # The statistics of a few rows' logits and of many may take different kernels.
        for rows in (1, LOGIT_ROWS) if _dispatch.is_gpu(self.decoder.device) else (1,):
            self._run(trial_pass(caches, rows, 1, PassOptions(mass_layers=(0,))), compiled=False)

    def launch(self, side_pass: SidePass) -> PassOutcome:
        """Raises only if one of several ranks fails in vLLM's own code, as it would in one of vLLM's own steps."""
        try:
            return PassOutcome(self._run(side_pass, compiled=not side_pass.options.state_layers))
        except ranks.PassFailed as failure:
            return PassOutcome(error=reason(failure.__cause__))  # type: ignore[arg-type]
        except Exception as error:
            if not self._alone:
                raise
            return PassOutcome(error=reason(error))

    def _run(self, side_pass: SidePass, compiled: bool) -> Fetch:
        decoder, options, adapter = self.decoder, side_pass.options, side_pass.jobs[0].adapter
        faults = ranks.Faults()
        with faults.put_off():
            if options.state_layers and not self._shows_states:
                raise refusals.refuse("hidden states from this model, whose layers return them in an unknown form")
            attention = PassAttention(decoder.caches, side_pass)
            packed, call = attention.packed, self._call(attention.packed, adapter, compiled)
            shifts = packed.tensor(decoder.position_shift(job.prompt, job.features) for job in side_pass.jobs)
            positions = packed.row_column + shifts[packed.row_sequence]
            spans = _spans(packed) if options.state_layers else attention.mass.new_empty(0)
        faults.raise_together()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, output: Tensor) -> None:
            with faults.put_off():
                output.copy_(attention(layer, q, k, v))

        with self._adapters.bypassed() if adapter is None and not call.compiled else contextlib.nullcontext():
            hidden, states = decoder.forward(
                call, packed.token_ids, positions, attend, options.state_layers, lambda x: spans @ x.float()
            )
        predicted = self._predict(hidden[packed.predicting], packed, options.likeliest, adapter, faults)
        faults.raise_together()
        mass = attention.mass[..., : max(segment.prefix for segment in side_pass.segments)].contiguous()
        mass = ranks.gathered(mass, -2) if options.mass_by_head else ranks.summed(mass)
        sums = torch.stack(states, 1) if states else mass.new_empty(0)
        return Fetch(*PassValues._make([*predicted, mass, sums, ranks.gathered(attention.drift, 1)]))

    def _call(self, packed: PackedSegments, adapter: Any, compiled: bool) -> ModelCall:
        picked = self._calls.pick(packed.rows, adapter is not None) if compiled else None
        call = picked or self.decoder.uncompiled_call(packed.rows)
        if adapter is not None or call.compiled:
            self._adapters.select(adapter, call.rows, _head_rows(packed))
        return call

    def _logits(self, hidden: Tensor, adapter: Any, selected_rows: int) -> Tensor:
        """An adapted head takes exactly the `selected_rows`. To select again would wait for the whole pass."""
        if adapter is not None:
            padded = F.pad(hidden, (0, 0, 0, selected_rows - len(hidden)))
            return self.decoder.model.compute_logits(padded)[: len(hidden)]
        with self._adapters.bypassed():
            return self.decoder.model.compute_logits(hidden)

    def _predict(
        self, hidden: Tensor, packed: PackedSegments, likeliest: bool, adapter: Any, faults: ranks.Faults
    ) -> Sequence[Tensor]:
        """The first five fields of `PassValues`."""
        rows, tokens = packed.candidates()
        candidates, pieces = hidden.new_zeros(len(rows), dtype=torch.float32), []
        for first in range(0, len(hidden), LOGIT_ROWS):
            logits = self._logits(hidden[first : first + LOGIT_ROWS], adapter, _head_rows(packed))
            with faults.put_off():
                entropy, logprob, logsumexp = ops.token_stats(logits, packed.targets[first : first + LOGIT_ROWS])
                assert logprob is not None
                pieces.append((entropy, logprob, logsumexp, logits.argmax(-1) if likeliest else packed.targets[:0]))
                if len(rows):
                    own = (rows - first).clamp(0, len(logits) - 1)
                    found = logits[own, tokens].float() - logsumexp[own]
                    candidates = torch.where(own == rows - first, found, candidates)
            del logits
        if not pieces:
            return [candidates] * 5
        return [*(torch.cat(own) if len(own) > 1 else own[0] for own in zip(*pieces, strict=True)), candidates]


def _head_rows(packed: PackedSegments) -> int:
    return min(max(len(packed.predicting), 1), LOGIT_ROWS)


def _spans(packed: PackedSegments) -> Tensor:
    """float32 [lines, rows]: one where a line of the mass sums that row."""
    rows = torch.arange(packed.rows, device=packed.device)
    return ((packed.mass_rows[:, :1] <= rows) & (rows < packed.mass_rows[:, 1:])).float()
