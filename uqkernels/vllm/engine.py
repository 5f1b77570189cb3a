"""Running a side pass through vLLM's model, against the blocks of requests that have ended."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels import ops
from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.planning import in_passes
from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.errors import UnsupportedError
from uqkernels.vllm.cache import LayerCache
from uqkernels.vllm.checkpoint import VllmAnatomy
from uqkernels.vllm.decoder import Decoder
from uqkernels.vllm.jobs import Job
from uqkernels.vllm.prompts import PaddedPrompts

_NOTHING_MORE = PassOptions()
_LOGIT_ROWS = 256  # logits lie outside the memory that vLLM has planned for, so few are held at once


class VllmEngine:
    """An `Engine` whose cached sequences are `jobs`.

    Segments count columns as `prompt` does, with the prompts padded on the left to one length. vLLM pads nothing, so
    they are moved to its columns on the way in, and the mass is moved back on the way out.
    """

    def __init__(self, decoder: Decoder, anatomy: VllmAnatomy, jobs: Sequence[Job], max_rows: int) -> None:
        self.anatomy, self.prompt = anatomy, PaddedPrompts(jobs, decoder.device)
        self.depth, self.refuse = anatomy.depth, anatomy.refuse
        self._decoder, self._jobs, self._max_rows = decoder, jobs, max_rows
        shifts = [decoder.position_shift(job.prompt, job.features) for job in jobs]
        self._shifts = torch.tensor(shifts, device=decoder.device)

    def run(self, segments: Sequence[Segment], options: PassOptions = _NOTHING_MORE) -> list[Reading]:
        return self._run(segments, options, None)

    def reread(self, segments: Sequence[Segment], options: PassOptions) -> list[Reading]:
        """`run` for segments that start with cached tokens, which must get the keys that they have in the cache.

        The last layer's keys depend on all that came before. So comparing them catches wrong positions, a
        wrong block table, and any form of attention that we did not know the model to have. The first layer's are
        compared too, since there 16-bit rounding is too small to hide a position that is off by one.
        """
        drifts: list[Tensor] = []  # each as a share of what is allowed
        readings = self._run(segments, options, drifts)
        # Each rank has its own heads' keys. All must stop together, or the others would wait in the next pass.
        if self._decoder.over_all_heads((~(torch.stack(drifts) <= 1)).float(), by_head=False).any():
            raise UnsupportedError("cannot score this request: its tokens get other keys when they are computed again")
        return readings

    def _run(self, segments: Sequence[Segment], options: PassOptions, drifts: list[Tensor] | None) -> list[Reading]:
        groups = in_passes([self._unpadded(segment) for segment in segments], self._max_rows)
        readings = [reading for group in groups for reading in self._one_pass(group, options, drifts)]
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
        return replace(segment, prefix=prefix, recomputed=(), tokens=tokens, start=prefix, hidden=hidden)

    def _table(self, cache: LayerCache, packed: PackedSegments) -> Tensor:
        """int32 [jobs, pages]. A block of the scheduler's may be several of the attention backend's pages."""
        split, owned = cache.pages_in_block, [job.blocks[cache.group] for job in self._jobs]
        widest = max(1, *map(len, owned))
        blocks = packed.tensor(([*own, *[0] * (widest - len(own))] for own in owned), torch.int32)
        return (blocks[..., None] * split + packed.tensor(range(split), torch.int32)).flatten(1)

    def _one_pass(
        self, segments: Sequence[Segment], options: PassOptions, drifts: list[Tensor] | None
    ) -> list[Reading]:
        decoder, packed = self._decoder, PackedSegments(segments, self._decoder.device)
        tables = {group: self._table(cache, packed) for group, cache in {c.group: c for c in decoder.caches}.items()}
        slots = max(tables[cache.group].shape[1] * cache.page_size for cache in decoder.caches)
        key_mask = None if packed.key_mask is None else F.pad(packed.key_mask, (0, slots - packed.keys))
        heads = (len(options.mass_layers), decoder.heads) if options.mass_by_head else ()
        mass = torch.zeros((len(packed.mass_rows), *heads, slots), dtype=torch.float32, device=decoder.device)

        tolerances = dict(zip((0, len(decoder.caches) - 1), self.anatomy.model.key_tolerances, strict=True))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache, summing = decoder.caches[layer], {}
            table = tables[cache.group]
            count = table.shape[1] * cache.page_size
            if layer in options.mass_layers and mass.numel():
                own = mass[:, options.mass_layers.index(layer)] if options.mass_by_head else mass
                summing = {"mass": own[..., :count], "mass_rows": packed.mass_rows}
            if drifts is not None and layer in tolerances:
                drifts.extend(drift / tolerances[layer] for drift in self._drifts(cache, table, packed, k))
            return cache.attend(
                q, k, v, block_table=table, row_starts=packed.row_starts, sequence=packed.sequence,
                prefix_len=packed.prefix_len, max_rows=packed.max_rows,
                key_mask=None if key_mask is None else key_mask[:, :count], **summing,
            )  # fmt: skip

        positions = packed.row_column + self._shifts[packed.row_sequence]
        layers = options.state_layers if len(packed.state_rows) else ()
        hidden, states = decoder.forward(packed.token_ids, positions, attend, layers)
        chosen = torch.stack([x[packed.state_rows] for x in states], 1) if states else hidden[:0]
        mass = decoder.over_all_heads(mass[..., : packed.keys].contiguous(), options.mass_by_head)
        predicted = self._predict(hidden[packed.predicting], packed, options.likeliest)
        return packed.unpack(Reading._make([*predicted, mass, chosen]))

    def _drifts(self, cache: LayerCache, table: Tensor, packed: PackedSegments, k: Tensor) -> list[Tensor]:
        """Each segment's median drift. A few rows may stray far, where rounding picks another expert."""
        columns = packed.row_column.clamp(max=table.shape[1] * cache.page_size - 1)
        drift = cache.drift(k, table[packed.row_sequence, columns // cache.page_size], columns % cache.page_size)
        return [
            own[: self._jobs[segment.sequence].cached - segment.prefix].median()
            for segment, own in zip(packed.segments, drift.split(list(map(len, packed.segments))), strict=True)
        ]

    def _predict(self, hidden: Tensor, packed: PackedSegments, likeliest: bool) -> list[Tensor]:
        """The first five fields of a `Reading`, for the whole pass."""
        rows, tokens = packed.candidates()
        candidates, pieces = hidden.new_zeros(len(rows), dtype=torch.float32), []
        for first in range(0, len(hidden), _LOGIT_ROWS):
            logits = self._decoder.logits(hidden[first : first + _LOGIT_ROWS])
            entropy, logprob, logsumexp = ops.token_stats(logits, packed.targets[first : first + _LOGIT_ROWS])
            assert logprob is not None
            pieces.append((entropy, logprob, logsumexp, logits.argmax(-1) if likeliest else packed.targets[:0]))
            own = (rows - first).clamp(0, len(logits) - 1)
            candidates = torch.where(own == rows - first, logits[own, tokens].float() - logsumexp[own], candidates)
        if not pieces:
            return [candidates] * 5
        return [*map(torch.cat, zip(*pieces, strict=True)), candidates]
