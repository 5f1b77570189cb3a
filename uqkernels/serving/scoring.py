"""The `uncertainty` object of a response. All of this runs on the model's thread."""

import logging
from collections.abc import Callable
from typing import Any

from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.hf.observe.trace import Trace
from uqkernels.serving.intake import Conversation
from uqkernels.serving.metrics import Metrics
from uqkernels.serving.protocol import ApiError, Wanted
from uqkernels.serving.settings import Settings
from uqkernels.vauq import api
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.parts import Parts
from uqkernels.vauq.scoring import ScoringPlan

_SCORES = ("vauq", "entropy", "image_information")
_PER_TOKEN = ("token_ids", "token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob")
Uncertainty = dict[str, Any]


class Scoring:
    def __init__(self, loaded: LoadedModel, settings: Settings, metrics: Metrics) -> None:
        self._loaded, self._metrics, self.calibration = loaded, metrics, settings.calibration
        self._anatomy = examine(loaded.model)
        self._plan = ScoringPlan.make(self._anatomy, settings.config, self.calibration)

    def check(self, wanted: Wanted | None) -> None:
        if wanted and wanted.abstain and (self.calibration is None or self.calibration.threshold is None):
            raise ApiError(400, "abstaining needs a server whose calibration has a threshold", "uncertainty.abstain")

    def recorder(self) -> Recorder:
        return Recorder(self._loaded.model, self._anatomy, self._plan.spec)

    def warm_up(self, inputs: Any) -> None:
        api.generate(self._loaded.model, inputs, self._plan.config, max_new_tokens=3, num_beams=1, disable_compile=True)

    def prefill(self, conversation: Conversation) -> Recorder:
        with self._metrics.seconds.labels("prefill").time():
            return tracing.record_prompts(self._loaded.model, self._anatomy, conversation.inputs, self._plan.spec)

    def given(self, recorder: Recorder, answer_ids: list[int], wanted: Wanted) -> Uncertainty:
        """The score of an answer to the prompt that `prefill` ran."""
        return self.of(lambda: tracing.read_answers(recorder, [answer_ids]), wanted)

    def of(self, make_trace: Callable[[], Trace], wanted: Wanted) -> Uncertainty:
        with self._metrics.seconds.labels("scoring").time():
            made = make_trace()
            (answer,) = self._plan.score(made)
        return self._describe(answer, wanted)

    def failed(self, error: Exception, wanted: Wanted) -> Uncertainty:
        """With no score there is no guarantee, so an answer that may be held back is."""
        self._metrics.unscored.inc()
        if (reason := ApiError.of(error)).status >= 500:
            logging.getLogger("uqkernels").error("scoring failed", exc_info=error)
        return {**dict.fromkeys(_SCORES), "error": str(reason), **({"abstained": True} if wanted.abstain else {})}

    def _describe(self, answer: Answer, wanted: Wanted) -> Uncertainty:
        found: Uncertainty = {name: getattr(answer, name) for name in _SCORES}
        if answer.risk is not None:
            found["risk"] = answer.risk
        for name, value in found.items():
            self._metrics.scores.labels(name).observe(value)
        if wanted.abstain and self.calibration is not None:
            found["abstained"] = self.calibration.abstains(answer)
            if found["abstained"]:  # its tokens and fields would give the answer away
                return found
        if wanted.tokens:
            found.update({name: getattr(answer, name) for name in _PER_TOKEN})
        if wanted.fields:
            try:
                fields = Parts(answer, self._loaded.tokenizer).fields().items()
                found["fields"] = {path: {name: getattr(x, name) for name in ("text", *_SCORES)} for path, x in fields}
            except InputError as error:
                found.update(fields=None, fields_error=str(error))
        return found
