"""The `reask` signal of short answers, for callers that want it without the claims."""

from typing import Any

from uqkernels.claims.mentions import find_mentions
from uqkernels.claims.probes import reask_segments, reask_signal
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.trace import Trace
from uqkernels.passes.segments import Segment
from uqkernels.text import REASONING, align, opens_reasoning


def reask_scores(trace: Trace, processor: Any) -> list[float | None]:
    """For each answer, the log-odds against the model giving it again when the question is put another way.

    All of them take one pass. An answer gets None if it is not short, or if its question cannot be asked again.
    """
    template, asked = question_template(trace.anatomy, processor), []
    prompts = zip(trace.layouts, trace.prompt.ids.tolist(), trace.token_ids, trace.truncated, strict=True)
    for layout, prompt_ids, token_ids, truncated in prompts:
        text, own = align(processor, token_ids, keep=REASONING).strip().text, list[Segment]()
        if template is not None and layout.image_end and not layout.recurrent:
            for mention in find_mentions(text, opens_reasoning(processor, prompt_ids), truncated is not False):
                if mention.kind == "answer":
                    own = reask_segments(layout, prompt_ids, template, text[mention.start : mention.stop])
        asked.append(own)
    readings = iter(trace.engine.run([segment for own in asked for segment in own]))
    return [reask_signal([float(next(readings).logprob.sum()) for _ in own]) if own else None for own in asked]
