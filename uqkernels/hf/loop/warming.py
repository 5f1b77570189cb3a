"""Readying the loop for a server on a GPU: a cache that never has to grow, and a graph for every bucket."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from uqkernels.engine import buckets
from uqkernels.engine.cache import NOWHERE
from uqkernels.engine.packing import Cores
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.hf.loop.handover import Prefilled
from uqkernels.hf.loop.memory import Memory

_FREE_SHARE = 0.6  # The rest of the free memory is for prefills and side passes.


def set_aside(memory: Memory, slots: int) -> None:
    """Size a cache that has held a prompt, for `slots` tokens or as many as fit."""
    if memory.graphs is not None:
        torch.cuda.empty_cache()
        fit = int(_FREE_SHARE * torch.cuda.mem_get_info(memory.device)[0]) // memory.cache.slot_bytes
        memory.reserve(min(slots, memory.cache.free + fit))
        memory.fixed = True


def capture_ahead(
    prefilled: Prefilled,
    max_batch: int,
    longest: int,
    steps: Sequence[PassOptions],
    passes: Sequence[tuple[PassOptions, float | None]],
) -> None:
    """Run every bucket, for sequences of up to `longest` tokens, and then stop capturing. `prefilled` is any prompt.

    `steps` has the options of each kind of step. `passes` has those of each kind of side pass, and the ratio of the
    core that it picks, if it does.
    """
    prompt, runner = prefilled.prompt, prefilled.runner
    if (graphs := runner.memory.graphs) is None:
        return
    graphs.most, sequence = math.inf, prompt.cache.sequences[0].fork(1)  # One token fits every bucket.
    widths = sorted({buckets.columns(count) for count in (*range(1, longest, 512), longest)})
    sizes = sorted({buckets.sequences(count) for count in range(1, max_batch + 1)})
    for width, size, options in itertools.product(widths, sizes, steps):
        # Padding brings each sequence to the first column of its bucket, and takes no slot.
        column = max(len(sequence), width // 4 if width > widths[0] else 0)
        forks = [sequence.fork() for _ in range(size)]
        for fork in forks:
            fork.slots = np.pad(fork.slots, (0, column - len(fork)), constant_values=NOWHERE)
        runner.step(forks, [column] * size, prompt.ids[0, -1:].repeat(size), options)
    segment = Segment(sequence=0, prefix=1, start=1, tokens=[0], predicting=range(1), targets=[0])
    mass = prompt.embeds[..., 0].float()
    for width, (options, ratio) in itertools.product(widths, passes):
        asking = replace(segment, mass_rows=[range(1)], state_rows=[0]) if options != PassOptions() else segment
        cores = None if ratio is None else Cores(mass, prompt.is_image, ratio)
        for bucket in buckets.all_for(width, bool(options.mass_layers)):
            with runner.memory.using():
                runner.side_pass(prompt, [asking], options, cores, least=bucket)
    graphs.frozen = True
