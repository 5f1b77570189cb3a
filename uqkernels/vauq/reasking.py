"""The `reask` signal of short answers, for callers that want it without the claims."""

from typing import Any

from uqkernels.claims.doubt import DEFAULT
from uqkernels.claims.probes import Probes
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.trace import Trace
from uqkernels.vauq.claiming import ClaimSettings, Texts, gaze_of


def reask_scores(trace: Trace, processor: Any, own_words: bool = False) -> list[float | None]:
    """For each answer, the log-odds against the model giving it again when the question is put another way.

    All of them take one pass. An answer gets None if it is not short, or if its question cannot be asked again.
    `own_words` is as for `ScoringPlan.score`.
    """
    template, gaze, probes = question_template(trace.anatomy, processor), gaze_of(trace.anatomy), []
    settings = ClaimSettings(DEFAULT, gaze, kinds=("answer",), foreign=False if own_words else None)
    for subject in Texts(trace, processor, [None] * len(trace.token_ids)).subjects([settings] * len(trace.token_ids)):
        probes.append(Probes(subject, template, gaze).asking)
    readings = iter(trace.engine.run([segment for own in probes for segment in own.segments]))
    found = (own.signals([next(readings) for _ in own.segments]) for own in probes)
    return [next((signals.get("reask") for signals in own.values()), None) for own in found]
