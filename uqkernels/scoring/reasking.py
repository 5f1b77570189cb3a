"""The `reask` signal of short answers, for callers that want it without the claims."""

from typing import Any

from uqkernels.engine.trace import Trace
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.template import question_template
from uqkernels.scoring.claiming import ClaimSettings, Texts, grounding_of
from uqkernels.scoring.claims.doubt import DEFAULT
from uqkernels.scoring.claims.probes import Probes


def reask_scores(trace: Trace, anatomy: Anatomy, processor: Any, own_words: bool = False) -> list[float | None]:
    """For each answer, the log-odds against the model giving it again when the question is put another way.

    All of them take one pass. An answer gets None if it is not short, or if its question cannot be asked again.
    `own_words` is as for `ScoringPlan.score`.
    """
    template, grounding, probes = question_template(anatomy, processor), grounding_of(anatomy), []
    settings = ClaimSettings(DEFAULT, grounding, kinds=("answer",), foreign=False if own_words else None)
    count = len(trace.token_ids)
    for subject in Texts(trace, anatomy, processor, [None] * count).subjects([settings] * count):
        probes.append(Probes(subject, template, grounding).asking)
    readings = iter(trace.engine.run([segment for own in probes for segment in own.segments]))
    found = (own.signals([next(readings) for _ in own.segments]) for own in probes)
    return [next((signals.get("reask") for signals in own.values()), None) for own in found]
