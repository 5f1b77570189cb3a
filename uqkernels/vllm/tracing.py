"""The first of a job's two side passes: reading its answer, for what transformers records as it generates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.nn.utils.rnn import pad_sequence

from uqkernels.engine.capture_spec import AnswerTotals, CaptureSpec
from uqkernels.engine.trace import Trace
from uqkernels.vllm.engine import VllmEngine
from uqkernels.vllm.jobs import Job


def read_jobs(engine: VllmEngine, jobs: Sequence[Job], spec: CaptureSpec) -> Trace:
    """Each segment is the prompt's last token, which predicts the answer's first, and then the answer."""
    layouts, length, segments = engine.prompt.layouts, engine.prompt.length, []
    for layout, job in zip(layouts, jobs, strict=True):
        own = range(1, len(job.answer) + 1)
        asked: dict[str, Any] = {"mass_rows": [own[:-1], own[-1:]], "state_rows": own if spec.detail else ()}
        segment = layout.segment(length - 1, length, job.answer)
        segments.append(replace(segment, predicting=range(len(own)), targets=job.answer, **asked))
    readings = engine.reread(segments, spec.pass_options(engine.anatomy.depth))
    return Trace(
        engine, spec, layouts, [job.answer for job in jobs],
        pad_sequence([own.entropy for own in readings], True), pad_sequence([own.logprob for own in readings], True),
        truncated=[job.truncated for job in jobs], prompt_states=None,
        generated=all(job.order.answer is None for job in jobs), control_tolerance=None,
        body=AnswerTotals.of(readings, 0, slice(-1), length),
        last=AnswerTotals.of(readings, 1, slice(-1, None), length),
    )  # fmt: skip
