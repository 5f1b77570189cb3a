"""The `Engine` that scoring sees under vLLM. It works on the host, and leaves each pass to the workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engine.planning import PromptLayout
from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.errors import UnsupportedError
from uqkernels.vllm.checkpoint import VllmAnatomy
from uqkernels.vllm.jobs import Job
from uqkernels.vllm.side_pass import PassLimits, PassValues, SidePass

RunPasses = Callable[[Sequence[SidePass]], list[PassValues]]
_NOTHING_MORE = PassOptions()


class PaddedPrompts:
    """The jobs' prompts, padded on the left as a `Trace` has them. `ids`, `present` and `is_image` are [B, P]."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.length = max(len(job.prompt) for job in jobs)
        self.padding = [self.length - len(job.prompt) for job in jobs]
        self.ids = torch.tensor([[*[0] * count, *job.prompt] for count, job in zip(self.padding, jobs, strict=True)])
        self.is_image, self.layouts = torch.zeros_like(self.ids, dtype=torch.bool), []
        for index, (count, job) in enumerate(zip(self.padding, jobs, strict=True)):
            self.is_image[index, count:][job.image_columns] = True
            image_end = job.image_end and count + job.image_end
            self.layouts.append(PromptLayout(index, self.length, image_end, frozenset(range(count))))
        self.present = torch.arange(self.length) >= torch.tensor(self.padding)[:, None]

    def cache_is_whole(self) -> bool:
        return True


class VllmEngine:
    """An `Engine` whose cached sequences are `jobs`, and whose readings are on the CPU.

    Segments count columns as `prompt` does, with the prompts padded on the left to one length. vLLM pads nothing, so
    they are moved to its columns on the way in, and the mass is moved back on the way out.
    """

    def __init__(self, run_passes: RunPasses, limits: PassLimits, anatomy: VllmAnatomy, jobs: Sequence[Job]) -> None:
        self.anatomy, self.prompt = anatomy, PaddedPrompts(jobs)
        self.depth, self.refuse = anatomy.depth, anatomy.refuse
        self._run_passes, self._limits, self._jobs = run_passes, limits, jobs

    def run(self, segments: Sequence[Segment], options: PassOptions = _NOTHING_MORE) -> list[Reading]:
        assert not options.state_layers, "the workers return only sums of states"
        return self._run(segments, options, compare_keys=False)

    def reread(self, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run` for segments that start with cached tokens, which must get the keys that they have in the cache.

        The last layer's keys depend on all that came before. So comparing them catches wrong positions, a
        wrong block table, and any form of attention that we did not know the model to have. The first layer's are
        compared too, since there 16-bit rounding is too small to hide a position that is off by one.

        Any states are summed over each of a segment's `mass_rows`.
        """
        return self._run(segments, options, compare_keys=True)

    def _run(self, segments: Sequence[Segment], options: PassOptions, compare_keys: bool) -> list[Reading]:
        groups = self._limits.split(self._jobs, list(map(self._unpadded, segments)), options)
        passes, readings = [SidePass.of(self._jobs, group, options, compare_keys) for group in groups], []
        for side_pass, values in zip(passes, self._run_passes(passes), strict=True):
            if compare_keys:
                self._check_keys(side_pass, values.drift)
            readings += values.readings(side_pass.segments)
        return [
            reading._replace(mass=F.pad(reading.mass, (self.prompt.padding[segment.sequence], 1)))
            for segment, reading in zip(segments, readings, strict=True)
        ]

    def _unpadded(self, segment: Segment) -> Segment:
        """`segment` in vLLM's columns, with the prompt's rows as tokens."""
        job, padding = self._jobs[segment.sequence], self.prompt.padding[segment.sequence]
        prefix, start = segment.prefix - padding, segment.start - padding
        assert job.image_end <= prefix <= job.cached and len(segment.recomputed) == start - prefix
        hidden = {column - padding for column in segment.hidden if column >= padding}
        tokens = [*job.prompt[prefix:start], *segment.tokens]
        if prefix + len(tokens) > self.anatomy.model.max_length:  # the rotary embedding's table may end there
            raise UnsupportedError(f"scoring needs more than the engine's {self.anatomy.model.max_length} positions")
        if job.adapter is not None and len(tokens) > self._limits.step_rows:  # LoRA's buffers end there
            raise UnsupportedError(
                f"with a LoRA adapter, scoring {len(tokens)} tokens needs a --max-num-batched-tokens of at least that"
            )
        return replace(segment, prefix=prefix, recomputed=(), tokens=tokens, start=prefix, hidden=hidden)

    def _check_keys(self, side_pass: SidePass, drift: Tensor) -> None:
        """By each segment's median. A few rows may stray far, where rounding picks another expert."""
        allowed = torch.tensor(self.anatomy.model.key_tolerances)[:, None]
        for segment, own in zip(side_pass.segments, drift.split(list(map(len, side_pass.segments)), -1), strict=True):
            cached = side_pass.jobs[segment.sequence].cached - segment.prefix
            if not (own[..., :cached].median(-1).values <= allowed).all():
                raise UnsupportedError(
                    "cannot score this request: its tokens get other keys when they are computed again"
                )
