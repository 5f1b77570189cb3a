"""The one place that scores a batch of answers. `uqkernels run`, our server and vLLM's scheduler all call it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.trace import Trace
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.template import question_template
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.batch import Batch
from uqkernels.scoring.batches.grid import Recorded, score_grid
from uqkernels.scoring.batches.method import Method, checked_scores, needs_of
from uqkernels.scoring.batches.needs import capture_spec
from uqkernels.scoring.batches.question import Question
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.foreign import for_checking
from uqkernels.scoring.plan import ScoringPlan


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """What is wanted for one answer.

    Attributes:
        vauq: False if only `methods` are wanted. The requests of one batch agree on this, and on `grid`.
        grid: score under each of the scorer's settings, and keep all that `uqkernels run` stores.
        by_layer: with `grid`, also keep each layer's attention to the image.
        methods: the names of the other methods to compute.
        text: False if the answer needs no text unless it has claims, which saves decoding it.
        foreign: the answer is a text to check, which answers no question. It must be alone in its batch.
        unsent: the characters to leave off the end of the text, such as a stop string.
    """

    claims: bool = False
    vauq: bool = True
    grid: bool = False
    by_layer: bool = False
    methods: Sequence[str] = ()
    text: bool = True
    foreign: bool = False
    unsent: int = 0


class Scored(NamedTuple):
    answer: Answer | None  # None without `vauq`
    recorded: Recorded | None  # None without `grid`
    methods: Mapping[str, tuple[float | None, float]]  # each one's score, and the seconds that it took
    seconds: float = 0.0  # this answer's share of the time that went on answering


class BatchScorer:
    """One model's settings and methods. The first of `grid` gives `vauq`, unless a calibration has its own settings."""

    def __init__(
        self,
        anatomy: Anatomy,
        loaded: LoadedModel,
        grid: Sequence[VAUQConfig | None],
        calibration: Calibration | None = None,
        methods: Sequence[Method] = (),
    ) -> None:
        for method in methods:
            anatomy.require_no_encoder(f"the method {method.name}")
        self.anatomy, self.methods = anatomy, {method.name: method for method in methods}
        self.plan = ScoringPlan.make(anatomy, grid[0], calibration, loaded.processor, claims=True)
        self.grid = [self.plan.config, *([] if calibration else filter(None, grid[1:]))]

    def warm_up(self) -> None:
        """Load what claims need, which would otherwise delay the first answer."""
        question_template(self.anatomy, self.plan.processor)
        find_mentions("There are two cats on the red sofa, and one of them sleeps.")

    def spec(self, requests: Sequence[ScoreRequest]) -> CaptureSpec:
        """The least that must be recorded of these requests' answers."""
        spec = replace(self.plan.spec, prompt_layer=None)
        if any(own.grid for own in requests):
            spec = CaptureSpec(self.anatomy.attention_layers, detail=True)
        if needs := [needs_of(self.methods[name]) for own in requests for name in own.methods]:
            spec = capture_spec(self.anatomy, needs, spec)
        return replace(spec, prompt_layer=self.plan.spec.prompt_layer) if any(x.claims for x in requests) else spec

    def answers(self, trace: Trace, requests: Sequence[ScoreRequest], own_words: bool = False) -> list[Answer]:
        """VAUQ and any claims, in one side pass. `own_words` is as for `ScoringPlan.score`."""
        plan = for_checking(self.plan) if requests[0].foreign else self.plan
        if not any(own.text or own.claims for own in requests) and not (plan.calibration and plan.calibration.reask):
            plan = replace(plan, processor=None)
        return plan.score(trace, [own.claims for own in requests], [own.unsent for own in requests], own_words)

    def score(self, batch: Batch, requests: Sequence[ScoreRequest]) -> list[Scored]:
        """All that the requests want. A batch that has no answers yet is answered first."""
        count, seconds = len(requests), 0.0
        answers: Sequence[Answer | None] = [None] * count
        recorded: Sequence[Recorded | None] = [None] * count
        if requests[0].grid:
            start = batch.clock()
            if batch.token_ids[0] is None:
                batch.generate()
            batch.trace  # noqa: B018 (given answers are read here, so that it counts as answering)
            seconds = (batch.clock() - start) / count
            first = functools.partial(self.answers, requests=requests)
            answers, recorded = score_grid(batch, self.grid, first, [own.by_layer for own in requests])
        elif requests[0].vauq:
            answers = self.answers(batch.trace, requests)
        methods: list[dict[str, tuple[float | None, float]]] = [{} for _ in requests]
        for name, method in self.methods.items():
            if any(name in own.methods for own in requests):
                scores, cost = batch.timed(functools.partial(checked_scores, method))
                for own, found, score in zip(requests, methods, scores, strict=True):
                    found |= {name: (score, cost)} if name in own.methods else {}
        return [Scored(*own, seconds) for own in zip(answers, recorded, methods, strict=True)]


class OtherEngine(Protocol):
    """An engine such as vLLM, which answers questions itself and scores them with a `BatchScorer` of its own."""

    name: str
    anatomy: Anatomy

    def __call__(
        self,
        loaded: LoadedModel,
        questions: Sequence[Question],
        token_ids: Sequence[Sequence[int] | None],
        requests: Sequence[ScoreRequest],
        max_new_tokens: int,
    ) -> Sequence[Scored | Exception]:
        """A question whose `token_ids` are None is answered greedily. One that fails has its error in its place."""
