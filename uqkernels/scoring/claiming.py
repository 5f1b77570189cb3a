"""Giving a trace's answers their text and their claims, with the claims' segments in the replay's pass."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.engine.trace import Trace
from uqkernels.engine.transfers import to_host
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.hf.models.image_numbers import image_numbers
from uqkernels.hf.models.template import question_template
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.claims import doubt
from uqkernels.scoring.claims.claim import Kind
from uqkernels.scoring.claims.fitted import weights_for
from uqkernels.scoring.claims.grounding import Grounding, HeatWeights
from uqkernels.scoring.claims.mentions import can_be_judged, find_mentions
from uqkernels.scoring.claims.probes import Probes
from uqkernels.scoring.claims.questions import asks_for_a_description
from uqkernels.scoring.claims.signals import TokenValues, is_foreign
from uqkernels.scoring.claims.subject import Subject
from uqkernels.text.alignment import REASONING, align, opens_reasoning


def grounding_of(anatomy: Anatomy, heat: HeatWeights | None = None) -> Grounding:
    return Grounding(
        anatomy.attention_layers,
        anatomy.depth,
        anatomy.text_config.num_attention_heads,
        heat,
        anatomy.keeps_prompt_states,
    )


def with_claims(spec: CaptureSpec, anatomy: Anatomy) -> CaptureSpec:
    """`spec`, and the image tokens' states that the lens needs."""
    return replace(spec, prompt_layer=grounding_of(anatomy).state_layer)


@dataclass(frozen=True)
class ClaimSettings:
    """How one model's claims are found and judged.

    Attributes:
        short: take an answer of a few words as one claim, and ask for it again.
        kinds: the kinds of claim that are wanted.
        foreign: whether somebody else wrote the answers. By default, a given answer's tokens tell.
    """

    weights: doubt.DoubtWeights
    grounding: Grounding
    short: bool = True
    kinds: Collection[str] = get_args(Kind)
    foreign: bool | None = None

    @classmethod
    def of(cls, anatomy: Anatomy) -> "ClaimSettings":
        """With the weights that were fitted to this checkpoint, if we ship any."""
        if not anatomy.keeps_prompt_states:  # those weights include the lens
            return cls(replace(doubt.DEFAULT, name=f"{doubt.DEFAULT.name}, without the lens"), grounding_of(anatomy))
        shape = (len(anatomy.attention_layers), anatomy.text_config.num_attention_heads)
        known = weights_for(*shape, lambda: sign_fingerprint(anatomy.model))
        return cls(known.doubt, grounding_of(anatomy, known.heat))


class Texts:
    """The texts of one trace's answers. Run `segments` with `options`, and give their readings to `complete`.

    `claims` has each answer's settings, or None for an answer whose claims are not wanted. `unsent` has the number of
    characters to leave off the end of each text: a stop string, and whatever its last token holds after it.
    """

    def __init__(
        self,
        trace: Trace,
        anatomy: Anatomy,
        processor: Any,
        claims: Sequence[ClaimSettings | None],
        unsent: Sequence[int] = (),
    ) -> None:
        self._trace, self._anatomy, self._processor, self._settings = trace, anatomy, processor, claims
        self._prompts = trace.host_prompt.ids.tolist()
        self._aligned = [
            align(processor, ids, keep=REASONING).drop_end(count).strip()
            for ids, count in zip(trace.token_ids, unsent or [0] * len(self._prompts), strict=True)
        ]
        self._thinking = [opens_reasoning(processor, ids) for ids in self._prompts]
        self._probes: dict[int, Probes] = {}
        self.options = PassOptions()
        wanted = {index: settings for index, settings in enumerate(claims) if settings is not None}
        for (index, settings), subject in zip(wanted.items(), self.subjects(claims), strict=True):
            assert trace.spec.prompt_layer == settings.grounding.state_layer, "record the trace `with_claims`"
            grounding = settings.grounding
            if trace.prompt_states is None:  # as for an image that was already in the cache
                grounding = replace(grounding, fitted=None, lens=False)
            self.options = grounding.options
            self._probes[index] = Probes(subject, question_template(self._anatomy, processor), grounding)
        every = [segment for own in self._probes.values() for segment in own.segments]
        # Several answers to one prompt ask the same questions again and again.
        shared = len({layout.sequence for layout in trace.layouts}) < len(trace.layouts)
        self._keys: Sequence[object] = list(map(repr, every)) if shared else range(len(every))
        self._distinct = dict(zip(self._keys, every, strict=True))
        self.segments: list[Segment] = list(self._distinct.values())

    @functools.cached_property
    def _foreign(self) -> list[bool]:
        trace = self._trace
        if trace.generated:
            return [False] * len(trace.token_ids)
        values = zip(trace.token_ids, *(own.tolist() for own in to_host(trace.entropy, trace.logprob)), strict=True)
        return [is_foreign(entropy[: len(ids)], logprob[: len(ids)]) for ids, entropy, logprob in values]

    def subjects(self, claims: Sequence[ClaimSettings | None]) -> Iterator[Subject]:
        """One for each answer that has settings."""
        trace, tokenizer = self._trace, getattr(self._processor, "tokenizer", self._processor)
        for index, settings in enumerate(claims):
            if settings is None:
                continue
            layout, prompt, aligned = trace.layouts[index], self._prompts[index], self._aligned[index]
            template, cut_off = question_template(self._anatomy, self._processor), trace.truncated[index] is not False
            question = template.question_in(prompt[layout.image_end :]) if template and layout.image_end else None
            mentions = find_mentions(aligned.text, self._thinking[index], cut_off, settings.short, question)
            foreign = self._foreign[index] if settings.foreign is None else settings.foreign
            describes = bool(settings.foreign) or asks_for_a_description(question)
            mentions = [x for x in mentions if can_be_judged(x, foreign, describes)]
            columns = trace.host_prompt.is_image[index].nonzero()[:, 0].tolist()
            yield Subject(
                layout, trace.token_ids[index], aligned, [own for own in mentions if own.kind in settings.kinds],
                trace.generated and trace.engine.prompt.cache_is_whole(), tokenizer, question, foreign,
                columns, image_numbers(self._anatomy.model.config, tokenizer, prompt, columns),
            )  # fmt: skip

    def complete(self, answers: Sequence[Answer], readings: Sequence[Reading]) -> list[Answer]:
        by_key = dict(zip(self._distinct, readings, strict=True))
        trace, waiting, done = self._trace, (by_key[key] for key in self._keys), []
        for index, answer in enumerate(answers):
            answer = replace(answer, text=self._aligned[index].text, thinking=self._thinking[index])
            if (settings := self._settings[index]) is not None:
                states = None if trace.prompt_states is None else trace.prompt_states[index]
                probes, weights = self._probes[index], settings.weights
                values = TokenValues(*(getattr(answer, f"token_{name}") for name in TokenValues._fields))
                own = [next(waiting) for _ in probes.segments]
                found = probes.claims(own, values, trace.prompt.is_image[index], states)
                claims = [weights.judge(claim) for claim in found if weights.rule(claim) is not None]
                overall = doubt.overall(claims, answer.token_logprob)
                answer = replace(answer, claims=claims, doubt=overall, doubt_weights=weights.name)
            done.append(answer)
        return done
