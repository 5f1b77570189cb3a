"""Giving a trace's answers their text and their claims, with the claims' segments in the replay's pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from uqkernels.claims import doubt
from uqkernels.claims.mentions import find_mentions
from uqkernels.claims.probes import Probes, Subject, pass_options
from uqkernels.claims.signals import TokenValues
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.trace import Trace
from uqkernels.passes.segments import PassOptions, Reading, Segment
from uqkernels.text import REASONING, align, opens_reasoning
from uqkernels.vauq.answer import Answer


def claim_options(anatomy: Anatomy) -> PassOptions:
    return pass_options(anatomy.attention_layers, anatomy.depth)


def with_claims(spec: CaptureSpec, anatomy: Anatomy) -> CaptureSpec:
    """`spec`, and the image tokens' states that the lens needs."""
    return replace(spec, prompt_layer=claim_options(anatomy).state_layers[0])


@dataclass(frozen=True)
class ClaimSettings:
    """`short`: take an answer of a few words as one claim, and ask for it again."""

    weights: doubt.DoubtWeights = doubt.DEFAULT
    short: bool = True


class Texts:
    """The texts of one trace's answers. Run `segments` with `options`, and give their readings to `complete`.

    `claims` has each answer's settings, or None for an answer whose claims are not wanted.
    """

    def __init__(self, trace: Trace, processor: Any, claims: Sequence[ClaimSettings | None]) -> None:
        self._trace, self._settings, self.options = trace, claims, claim_options(trace.anatomy)
        prompts = trace.prompt.ids.tolist()
        self._aligned = [align(processor, ids, keep=REASONING).strip() for ids in trace.token_ids]
        self._thinking = [opens_reasoning(processor, ids) for ids in prompts]
        self._probes: dict[int, Probes] = {}
        if any(claims):
            assert trace.spec.prompt_layer == self.options.state_layers[0], (
                "the trace was recorded without `with_claims`"
            )
            template = question_template(trace.anatomy, processor)
            tokenizer = getattr(processor, "tokenizer", processor)
            cached = trace.generated and trace.engine.prompt.cache_is_whole()
            for index, (settings, aligned) in enumerate(zip(claims, self._aligned, strict=True)):
                if settings is not None:
                    cut_off = trace.truncated[index] is not False
                    mentions = find_mentions(aligned.text, self._thinking[index], cut_off, settings.short)
                    ids = trace.token_ids[index]
                    subject = Subject(trace.layouts[index], prompts[index], ids, aligned, mentions, cached, tokenizer)
                    self._probes[index] = Probes(subject, template)
        self.segments: list[Segment] = [segment for own in self._probes.values() for segment in own.segments]

    def complete(self, answers: Sequence[Answer], readings: Sequence[Reading]) -> list[Answer]:
        trace, waiting, done = self._trace, iter(readings), []
        for index, answer in enumerate(answers):
            answer = replace(answer, text=self._aligned[index].text, thinking=self._thinking[index])
            if (settings := self._settings[index]) is not None:
                assert trace.prompt_states is not None
                probes = self._probes[index]
                values = TokenValues(*(getattr(answer, f"token_{name}") for name in TokenValues._fields))
                own = [next(waiting) for _ in probes.segments]
                found = probes.claims(own, values, trace.prompt.is_image[index], trace.prompt_states[index])
                claims = list(map(settings.weights.judge, found))
                overall = doubt.overall(claims, answer.token_logprob)
                answer = replace(answer, claims=claims, doubt=overall, doubt_weights=settings.weights.name)
            done.append(answer)
        return done
