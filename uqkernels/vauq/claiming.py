"""Giving a trace's answers their text and their claims, with the claims' segments in the replay's pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from uqkernels.claims import doubt
from uqkernels.claims.fitted import weights_for
from uqkernels.claims.gaze import Gaze, HeatWeights
from uqkernels.claims.mentions import find_mentions
from uqkernels.claims.probes import Probes, Subject
from uqkernels.claims.signals import TokenValues
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.hf.observe.trace import Trace
from uqkernels.passes.segments import PassOptions, Reading, Segment
from uqkernels.text import REASONING, align, opens_reasoning
from uqkernels.vauq.answer import Answer


def gaze_of(anatomy: Anatomy, heat: HeatWeights | None = None) -> Gaze:
    return Gaze(
        anatomy.attention_layers,
        anatomy.depth,
        anatomy.text_config.num_attention_heads,
        heat,
        anatomy.keeps_prompt_states,
    )


def with_claims(spec: CaptureSpec, anatomy: Anatomy) -> CaptureSpec:
    """`spec`, and the image tokens' states that the lens needs."""
    return replace(spec, prompt_layer=gaze_of(anatomy).state_layer)


@dataclass(frozen=True)
class ClaimSettings:
    """How one model's claims are judged. `short` takes an answer of a few words as one claim, and asks for it again."""

    weights: doubt.DoubtWeights
    gaze: Gaze
    short: bool = True

    @classmethod
    def of(cls, anatomy: Anatomy) -> "ClaimSettings":
        """With the weights that were fitted to this checkpoint, if we ship any."""
        if not anatomy.keeps_prompt_states:  # those weights include the lens
            return cls(replace(doubt.DEFAULT, name=f"{doubt.DEFAULT.name}, without the lens"), gaze_of(anatomy))
        shape = (len(anatomy.attention_layers), anatomy.text_config.num_attention_heads)
        known = weights_for(*shape, lambda: sign_fingerprint(anatomy.model))
        return cls(known.doubt, gaze_of(anatomy, known.heat))


class Texts:
    """The texts of one trace's answers. Run `segments` with `options`, and give their readings to `complete`.

    `claims` has each answer's settings, or None for an answer whose claims are not wanted. `unsent` has the number of
    characters to leave off the end of each text: a stop string, and whatever its last token holds after it.
    """

    def __init__(
        self, trace: Trace, processor: Any, claims: Sequence[ClaimSettings | None], unsent: Sequence[int] = ()
    ) -> None:
        self._trace, self._settings = trace, claims
        prompts = trace.host_prompt.ids.tolist()
        self._aligned = [
            align(processor, ids, keep=REASONING).drop_end(count).strip()
            for ids, count in zip(trace.token_ids, unsent or [0] * len(prompts), strict=True)
        ]
        self._thinking = [opens_reasoning(processor, ids) for ids in prompts]
        self._probes: dict[int, Probes] = {}
        self.options, tokenizer = PassOptions(), getattr(processor, "tokenizer", processor)
        for index, (settings, aligned, ids) in enumerate(zip(claims, self._aligned, trace.token_ids, strict=True)):
            if settings is not None:
                assert trace.spec.prompt_layer == settings.gaze.state_layer, "record the trace `with_claims`"
                if trace.prompt_states is None:  # as for an image that was already in the cache
                    settings = replace(settings, gaze=replace(settings.gaze, fitted=None, lens=False))
                self.options, cut_off = settings.gaze.options, trace.truncated[index] is not False
                mentions = find_mentions(aligned.text, self._thinking[index], cut_off, settings.short)
                cached = trace.generated and trace.engine.prompt.cache_is_whole()
                subject = Subject(trace.layouts[index], prompts[index], ids, aligned, mentions, cached, tokenizer)
                self._probes[index] = Probes(subject, question_template(trace.anatomy, processor), settings.gaze)
        self.segments: list[Segment] = [segment for own in self._probes.values() for segment in own.segments]

    def complete(self, answers: Sequence[Answer], readings: Sequence[Reading]) -> list[Answer]:
        trace, waiting, done = self._trace, iter(readings), []
        for index, answer in enumerate(answers):
            answer = replace(answer, text=self._aligned[index].text, thinking=self._thinking[index])
            if (settings := self._settings[index]) is not None:
                states = None if trace.prompt_states is None else trace.prompt_states[index]
                probes = self._probes[index]
                values = TokenValues(*(getattr(answer, f"token_{name}") for name in TokenValues._fields))
                own = [next(waiting) for _ in probes.segments]
                found = probes.claims(own, values, trace.prompt.is_image[index], states)
                claims = list(map(settings.weights.judge, found))
                overall = doubt.overall(claims, answer.token_logprob)
                answer = replace(answer, claims=claims, doubt=overall, doubt_weights=settings.weights.name)
            done.append(answer)
        return done
