"""Checking texts that somebody else wrote about an image. They answer no question, and their wording is no evidence."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from uqkernels.errors import InputError, InputWarning
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.inputs import for_generation
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.scaling import encode_for_answer
from uqkernels.hf.models.template import require_questions
from uqkernels.hf.observe import tracing
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.claims.questions import CAPTION
from uqkernels.scoring.config import VAUQConfig
from uqkernels.scoring.plan import ScoringPlan
from uqkernels.scoring.second_look import look_again, require_second_look

MOST_TOKENS = 4096  # of one text


def for_checking(plan: ScoringPlan) -> ScoringPlan:
    """`plan`, for somebody else's text. "A red bus" is then two claims, and not a short answer.

    Of a calibration, only the rules that were fitted to such texts apply. It gives no risk, which is for answers.
    """
    assert plan.claims is not None
    weights = plan.claims.weights
    if plan.calibration is not None and plan.calibration.rules:
        weights = plan.calibration.doubt_weights(weights, by_author=True)
    # A JSON value is judged by its own probability, which says nothing when no question asked for it.
    kinds = [kind for kind in plan.claims.kinds if kind != "field"]
    claims = replace(plan.claims, weights=weights, short=False, kinds=kinds, foreign=True)
    return replace(plan, calibration=None, claims=claims)


class Checker:
    """A model that is ready to check texts."""

    def __init__(self, loaded: LoadedModel, calibration: Calibration | None = None, second_look: bool = False) -> None:
        require_questions(loaded, "checking a text")
        if second_look:
            require_second_look(loaded, calibration)
        self.loaded, self._second_look, self._anatomy = loaded, second_look, examine(loaded.model)
        config = None if calibration else VAUQConfig(replay="cached")
        self._plan = for_checking(ScoringPlan.make(self._anatomy, config, calibration, loaded.processor, claims=True))
        instruction = calibration and calibration.settings["instruction"]
        self._question = f"{CAPTION}\n{instruction}" if instruction else CAPTION

    def token_ids(self, text: Any) -> list[int]:
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"the text to check must be some text, not {text!r}")
        if re.search("[\ud800-\udfff]", text):
            raise InputError("the text has half of a character (a lone surrogate), as when an emoji is cut in two")
        ids = [] if len(text) > 32 * MOST_TOKENS else self.loaded.for_answer("").answer_ids(self._question, text)
        if not 0 < len(ids) <= MOST_TOKENS:
            raise InputError(f"the text is too long: the limit is {MOST_TOKENS} tokens")
        return ids

    def check(self, images: Sequence[Image.Image], texts: Sequence[str]) -> tuple[LoadedModel, list[Answer]]:
        """Texts about the same images, which share one prefill. The model has the resolution that was used."""
        if not images:
            raise InputError("there is no image to check the text against")
        ids, turns = list(map(self.token_ids, texts)), [Turn("user", [*images, self._question])]
        prompt = encode_for_answer(self.loaded.for_answer(""), turns, max(map(len, ids)))
        if prompt.note is not None:
            warnings.warn(prompt.note, InputWarning, stacklevel=3)
        inputs = for_generation(self._anatomy, prompt.inputs)
        prefill = tracing.record_prompts(self.loaded.model, self._anatomy, inputs, self._plan.spec)
        answers = self._plan.score(tracing.read_answers(prefill, ids, [0] * len(ids)))
        return prompt.loaded, [look_again(prompt.loaded, images, x) if self._second_look else x for x in answers]
