"""The `reask` signal of short answers, for callers that want it without the claims."""

from typing import Any

from uqkernels.claims.mentions import find_mentions
from uqkernels.claims.probes import Probes, Subject
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.trace import Trace
from uqkernels.text import REASONING, align, opens_reasoning
from uqkernels.vauq.claiming import gaze_of


def reask_scores(trace: Trace, processor: Any) -> list[float | None]:
    """For each answer, the log-odds against the model giving it again when the question is put another way.

    All of them take one pass. An answer gets None if it is not short, or if its question cannot be asked again.
    """
    template, gaze, probes = question_template(trace.anatomy, processor), gaze_of(trace.anatomy), []
    prompts = zip(trace.layouts, trace.host_prompt.ids.tolist(), trace.token_ids, trace.truncated, strict=True)
    for layout, prompt_ids, token_ids, truncated in prompts:
        aligned = align(processor, token_ids, keep=REASONING).strip()
        mentions = find_mentions(aligned.text, opens_reasoning(processor, prompt_ids), truncated is not False)
        short = [own for own in mentions if own.kind == "answer"]
        probes.append(Probes(Subject(layout, prompt_ids, token_ids, aligned, short, cached=False), template, gaze))
    readings = iter(trace.engine.run([segment for own in probes for segment in own.asking]))
    found = (own.asked_signals([next(readings) for _ in own.asking]) for own in probes)
    return [signals[0].get("reask") if signals else None for signals in found]
