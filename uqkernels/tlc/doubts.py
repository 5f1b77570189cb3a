"""A claim's doubt as TLC's confidence: each object that a caption names has a confidence of one minus its doubt.

The doubt is the one that `uq.score(..., VAUQConfig(replay="cached"), claims=True)` gives for the model's own text. This
module only arranges the passes, so that they start from the prompts that the search has already read.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from uqkernels import ops
from uqkernels.engine import planning
from uqkernels.engine.segments import PassOptions
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.loop.drafts import Drafts, Prefix
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe import tracing
from uqkernels.scoring.claims.claim import Claim, Mention
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.claims.probes import Probes
from uqkernels.scoring.claims.signals import TokenValues
from uqkernels.scoring.claims.subject import Subject
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.plan import ScoringPlan
from uqkernels.text.alignment import Aligned
from uqkernels.tlc.results import Span

# Numbers and quoted text are left alone: the model's second choice of a number is no better than its first.
_KINDS = ("object", "word")


def scoring_plan(anatomy: Anatomy, processor: Any) -> ScoringPlan:
    plan = ScoringPlan.make(anatomy, VAUQConfig(replay="cached"), processor=processor, claims=True)
    assert plan.claims is not None
    return replace(plan, claims=replace(plan.claims, short=False, kinds=_KINDS, foreign=False))


def _span(claim: Claim) -> Span:
    return Span(claim.name, claim.text, claim.tokens[0], claim.tokens[-1] + 1, 1 - claim.doubt)


def objects_in_captions(
    prompts: SharedPrompts, captions: Sequence[Sequence[list[int]]], processor: Any
) -> list[list[list[Span]]]:
    """The objects of each whole caption of each prompt. It takes two passes: one to read, and one to replay."""
    engine = prompts.require_engine()
    plan = scoring_plan(engine.anatomy, processor)
    prefill = tracing.Prefill(engine, plan.spec, prompts.logits, prompts.states, prompts.altered)
    rows = [row for row, own in enumerate(captions) for _ in own]
    trace = tracing.read_answers(prefill, [ids for own in captions for ids in own], rows)
    answers = iter(plan.score(trace))
    return [[[_span(claim) for claim in next(answers).claims or ()] for _ in own] for own in captions]


class Sentence(NamedTuple):
    """The newest sentence of a description. The lists hold a value for each token of the whole description."""

    sequence: int
    token_ids: list[int]
    entropy: list[float]
    logprob: list[float]
    aligned: Aligned  # the sentence's text, in which the earlier tokens have no characters


@dataclass
class SentenceJudge:
    """Finds the objects of descriptions while they are written in `cache`. It tests each name once for a prompt.

    Image information needs the description again with the core hidden. A second cache holds that, so the accepted
    sentences are computed once there too. The core therefore cannot change: the first sentence that is tested picks it.
    """

    prompts: SharedPrompts
    cache: Drafts
    processor: Any
    _known: dict[tuple[int, str], float] = field(default_factory=dict)
    _with_core: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        engine = self.prompts.require_engine()
        self._plan = scoring_plan(engine.anatomy, self.processor)
        self._template = question_template(engine.anatomy, self.processor)
        self._masked = self.prompts.drafts()

    def objects(self, sentences: Sequence[Sentence]) -> list[list[Span]]:
        """The objects of sentences from different prompts. The spans count tokens from the description's start."""
        mentions = [
            [mention for mention in find_mentions(own.aligned.text, short=False) if mention.kind in _KINDS]
            for own in sentences
        ]
        prompt, subjects = self.cache.engine.prompt, []
        for own, named in zip(sentences, mentions, strict=True):
            if new := [mention for mention in named if (own.sequence, mention.name) not in self._known]:
                layout = prompt.layouts[own.sequence]
                subjects.append((own, Subject(layout, own.token_ids, own.aligned, new, cached=True)))
        if subjects:
            self._test(*zip(*subjects, strict=True))
        return [[self._span(own, one) for one in named] for own, named in zip(sentences, mentions, strict=True)]

    def _span(self, sentence: Sentence, mention: Mention) -> Span:
        tokens, text = sentence.aligned.tokens(mention.start, mention.stop), sentence.aligned.text
        confidence = self._known[sentence.sequence, mention.name]
        return Span(mention.name, text[mention.start : mention.stop], tokens[0], tokens[-1] + 1, confidence)

    def _test(self, sentences: Collection[Sentence], subjects: Sequence[Subject]) -> None:
        engine, states, settings = self.cache.engine, self.prompts.states, self._plan.claims
        assert states is not None and settings is not None
        self.cache.hold([Prefix(sentence.sequence, sentence.token_ids[:-1]) for sentence in sentences])
        self._pick_cores([subject for subject in subjects if subject.prompt.sequence not in self._with_core])
        probes = [Probes(subject, self._template, settings.grounding) for subject in subjects]
        segments = [segment for own in probes for segment in own.segments]
        readings = iter(engine.run(segments, settings.grounding.options))
        for sentence, own, masked in zip(sentences, probes, self._replay(subjects), strict=True):
            row, values = sentence.sequence, TokenValues(sentence.entropy, sentence.logprob, *masked)
            read = [next(readings) for _ in own.segments]
            for claim in own.claims(read, values, engine.prompt.is_image[row], states[row]):
                self._known[row, claim.name] = 1 - settings.weights.judge(claim).doubt

    def _pick_cores(self, subjects: Sequence[Subject]) -> None:
        engine, segments = self.cache.engine, []
        for subject in subjects:
            rows = range(max(len(subject.token_ids) - 1, 1))  # as in the cached replay, without the last token's row
            segments.append(replace(planning.resume(subject.prompt, subject.token_ids, rows), mass_rows=[rows]))
        assert self._plan.config.mask_ratio is not None
        for segment, reading in zip(segments, engine.run(segments, PassOptions(self._plan.spec.layers)), strict=True):
            row = segment.sequence
            core = ops.topk_mask(reading.mass, engine.prompt.is_image[row, None], self._plan.config.mask_ratio)
            self._masked.hide(row, core[0].nonzero()[:, 0].tolist())
            self._with_core.add(row)

    def _replay(self, subjects: Sequence[Subject]) -> list[tuple[list[float], list[float]]]:
        """Entropies and log-probabilities with the core hidden, up to the last mention; NaN before the first."""
        prefixes: list[Prefix] = []
        targets: list[int] = []
        for subject in subjects:
            tokens = subject.aligned.tokens(subject.mentions[0].start, subject.mentions[-1].stop)
            targets += subject.token_ids[tokens[0] : tokens[-1] + 1]
            rows = tokens[-1] + 1 - tokens[0]
            prefixes.append(Prefix(subject.prompt.sequence, subject.token_ids[: tokens[-1]], rows))
        logits = self._masked.logits(prefixes)
        stats = ops.token_stats(logits, torch.tensor(targets, device=logits.device))
        assert stats.logprob is not None
        sizes, values = [prefix.rows for prefix in prefixes], []
        for prefix, entropy, logprob in zip(
            prefixes, stats.entropy.split(sizes), stats.logprob.split(sizes), strict=True
        ):
            earlier = [math.nan] * (len(prefix.tokens) + 1 - prefix.rows)
            values.append((earlier + entropy.tolist(), earlier + logprob.tolist()))
        return values
