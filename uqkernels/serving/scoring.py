"""Makes the `uncertainty` object of each response. All of this runs on the model's thread."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uqkernels.api import generating as api
from uqkernels.api.showing import view_of
from uqkernels.baselines import Batch, Question
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.engine.segments import PassOptions
from uqkernels.engine.trace import Trace
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.template import require_questions
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.precompile import compile_kernels
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.scorer import BatchScorer, ScoreRequest
from uqkernels.scoring.fields.shape import Shape
from uqkernels.scoring.second_look import look_again, require_second_look
from uqkernels.serving.intake import Conversation
from uqkernels.serving.methods import OfferedMethods, method_scores
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.options import ScoreOptions
from uqkernels.serving.policy import Policy
from uqkernels.serving.protocol import report
from uqkernels.serving.settings import Settings
from uqkernels.serving.uncertainty import Uncertainty, describe, failed, with_warnings

_SAMPLE_TOKENS = 128  # the limit on a method's samples, where the request sets none

MakeTrace = Callable[[Sequence[int]], Trace]  # the trace of some rows of a batch


class Unscored(NamedTuple):
    """A complete answer that waits for its score. `seed` and `max_tokens` are for the methods that sample."""

    conversation: Conversation
    wanted: ScoreOptions
    token_ids: list[int]
    content: str  # the text that the client has, which the claims' offsets index
    ended: bool  # by the model's end token, so that nothing was cut off
    seed: int = 0
    max_tokens: int | None = None
    unsent: int = 0  # the characters that a stop string took off the end of the tokens' text
    shape: Shape | None = None  # the JSON that it had to be
    warnings: Callable[[Answer], Sequence[str]] = lambda answer: ()  # what its scores show to be amiss
    calls: Sequence[str] = ()  # the arguments of the tool calls that an upstream parsed, with which `content` ends
    foreign: bool = False  # it is a text to check, which answers no question
    own_words: bool = True  # the model wrote it, here or upstream, and the client did not give it


class Scoring:
    def __init__(self, loaded: LoadedModel, settings: Settings, metrics: Metrics) -> None:
        self._loaded, self._metrics, self.calibration = loaded, metrics, settings.calibration
        self._anatomy, self._max_tokens = examine(loaded.model), settings.limits.max_tokens
        self._anatomy.require_no_encoder("the server")
        self.methods = OfferedMethods(settings, loaded.model.device)
        self._scorer = BatchScorer(self._anatomy, loaded, [settings.config], self.calibration, self.methods.all)
        self._plan = self._scorer.plan
        penalty = loaded.model.generation_config.repetition_penalty or 1.0
        self.policy = Policy(self.calibration, self.methods.offered, repetition_penalty=penalty, claims=settings.claims)

    def _request(self, wanted: ScoreOptions, **more: Any) -> ScoreRequest:
        return ScoreRequest(claims=wanted.needs_claims, methods=self.methods.names(wanted), text=False, **more)

    def _spec(self, wanted: Sequence[ScoreOptions]) -> CaptureSpec:
        return self._scorer.spec(list(map(self._request, wanted)))

    def spec(self, wanted: ScoreOptions | None) -> CaptureSpec:
        return CaptureSpec(()) if wanted is None else self._spec([wanted])

    @property
    def is_exact(self) -> bool:
        return self._plan.config.replay == "exact"

    def pass_kinds(self) -> tuple[list[PassOptions], list[tuple[PassOptions, float | None]]]:
        """The kinds of step and of side pass that answers, scores and claims take, as `capture_ahead` wants them."""
        assert self._plan.claims is not None
        plain, claims = PassOptions(), self._plan.claims.grounding.options
        ratio = None if self.is_exact else self._plan.config.mask_ratio
        passes = dict.fromkeys([(plain, None), (plain, ratio), (claims, ratio)])
        return [plain, self._plan.spec.pass_options(self._anatomy.depth)], list(passes)

    def recorder(self, wanted: Sequence[ScoreOptions]) -> Recorder:
        return Recorder(self._loaded.model, self._anatomy, self._spec(wanted))

    def warm_up(self, inputs: Any, max_batch: int) -> None:
        api.generate(self._loaded.model, inputs, self._plan.config, max_new_tokens=3, num_beams=1, disable_compile=True)
        if self.policy.claims:
            self._scorer.warm_up()
        compile_kernels(self._anatomy, inputs, max_batch)

    def prefill(self, conversation: Conversation, wanted: ScoreOptions) -> tracing.Prefill:
        """Runs a prompt whose answer comes from elsewhere, for `given`."""
        with self._metrics.seconds.labels("prefill").time():
            return tracing.record_prompts(self._loaded.model, self._anatomy, conversation.inputs, self._spec([wanted]))

    def given(self, prefill: tracing.Prefill, answer: Unscored) -> Uncertainty:
        """The score of an answer to the prompt that `prefill` ran. A failure is raised."""

        def make_trace(rows: Sequence[int]) -> Trace:
            return tracing.read_answers(prefill, [answer.token_ids])

        if answer.foreign:
            require_questions(self._loaded, "checking a text")
        trace, found = self._vauq(make_trace, {0: answer})
        return dict(self._with_methods(trace, make_trace, {0: answer}, found, model_is_free=True))[0]

    def together(
        self, make_trace: MakeTrace, answers: Mapping[int, Unscored], model_is_free: bool
    ) -> Iterator[tuple[int, Uncertainty]]:
        """Scores some rows of a batch in one pass, and yields each with its score as soon as that is complete.

        If the pass fails, each row is tried alone, and one that fails again gets null scores with the reason.
        """

        def score(rows: Sequence[int]) -> list[Iterable[tuple[int, Uncertainty]]]:
            own = {row: answers[row] for row in rows}
            trace, found = self._vauq(make_trace, own)
            return [self._with_methods(trace, make_trace, own, found, model_is_free)]

        scored = isolating(score, list(answers), lambda row, error: [(row, self.failed(error, answers[row].wanted))])
        return itertools.chain.from_iterable(scored)

    def failed(self, error: Exception, wanted: ScoreOptions) -> Uncertainty:
        """Null scores, with the reason."""
        return self._metrics.scores.count(failed(str(report(error, "scoring failed")), wanted))

    def _vauq(self, make_trace: MakeTrace, answers: Mapping[int, Unscored]) -> tuple[Trace, dict[int, Uncertainty]]:
        with self._metrics.seconds.labels("scoring").time():
            trace = make_trace(list(answers))
            scored = dict(zip(answers, self._score(trace, list(answers.values())), strict=True))
        return trace, {row: self._describe(scored[row], answers[row]) for row in answers}

    def _score(self, trace: Trace, answers: Sequence[Unscored]) -> list[Answer]:
        if any(answer.wanted.needs_claims for answer in answers):
            # The trace cannot tell an end token from a request's own limit or stop string.
            trace.truncated = [not answer.ended for answer in answers]
        requests = [self._request(own.wanted, unsent=own.unsent, foreign=own.foreign) for own in answers]
        scored = self._scorer.answers(trace, requests, answers[0].own_words)  # a given answer is scored alone
        return [
            self._looked_again(x, own) if own.wanted.second_look else x for x, own in zip(scored, answers, strict=True)
        ]

    def _looked_again(self, answer: Answer, unscored: Unscored) -> Answer:
        require_second_look(self._loaded, self.calibration)
        return look_again(unscored.conversation.made_by(self._loaded), unscored.conversation.images, answer)

    def _with_methods(
        self,
        trace: Trace,
        make_trace: MakeTrace,
        answers: Mapping[int, Unscored],
        found: Mapping[int, Uncertainty],
        model_is_free: bool,
    ) -> Iterator[tuple[int, Uncertainty]]:
        """Adds the methods' scores to `found`. `trace` is that of all of `answers`. The quickest rows come first."""

        def make_batch(rows: Sequence[int]) -> Batch:
            own = [answers[row] for row in rows]
            return Batch(
                own[0].conversation.made_by(self._loaded),
                [Question.of(answer.conversation.turns, answer.seed % 2**48) for answer in own],
                self._plan.config,
                [answer.token_ids for answer in own],
                min(own[0].max_tokens or _SAMPLE_TOKENS, self._max_tokens),
                make_trace=lambda: trace if list(rows) == list(answers) else make_trace(rows),
                model_is_free=model_is_free,
                examined=self._anatomy,
            )

        # Rows that ask for the same methods share a batch. One whose methods run the model goes alone, under its own
        # limit on tokens, so that the memory for its samples does not multiply by the number of rows. So does one whose
        # prompt was made under settings of its own.
        groups: dict[tuple[int, tuple[str, ...]], list[int]] = {}
        for row, answer in answers.items():
            alone = row if self.methods.run_the_model(answer.wanted) or answer.conversation.changes else -1
            groups.setdefault((alone, self.methods.names(answer.wanted)), []).append(row)
        for (_, names), rows in sorted(groups.items()):
            if names:
                with self._metrics.seconds.labels("methods").time():
                    for row, more in zip(rows, method_scores(self._scorer, names, make_batch, rows), strict=True):
                        found[row].update(more)
            yield from ((row, found[row]) for row in rows)

    def _describe(self, answer: Answer, unscored: Unscored) -> Uncertainty:
        def view(shown: Answer) -> str:
            return view_of(unscored.conversation.made_by(self._loaded), unscored.conversation.images, shown).html()

        assert self._plan.claims is not None
        tokenizer, weights = self._loaded.tokenizer, self._plan.claims.weights
        found = describe(
            answer,
            unscored.wanted,
            unscored.content,
            tokenizer,
            self.calibration,
            weights,
            view,
            unscored.shape,
            unscored.calls,
        )
        return with_warnings(self._metrics.scores.count(found), unscored.warnings(answer))
