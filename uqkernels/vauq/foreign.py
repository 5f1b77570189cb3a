"""Checking texts that somebody else wrote about an image. They answer no question, and their wording is no evidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from uqkernels.claims.questions import CAPTION
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.inputs import for_generation
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe import tracing
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.calibration import Calibration
from uqkernels.vauq.config import VAUQConfig
from uqkernels.vauq.scoring import ScoringPlan


def for_checking(plan: ScoringPlan) -> ScoringPlan:
    """`plan`, for somebody else's text. "A red bus" is then two claims, and not a short answer."""
    assert plan.claims is not None
    return replace(plan, claims=replace(plan.claims, short=False, foreign=True))


def require_checker(loaded: LoadedModel) -> None:
    """Without other questions, only the text's own probability would be left, which punishes its wording."""
    anatomy = examine(loaded.model)
    if anatomy.recurrent or question_template(anatomy, loaded.processor) is None:
        raise UnsupportedError(
            "checking a text needs a model without recurrent layers, whose chat template puts the question after the "
            "image"
        )


def text_ids(loaded: LoadedModel, text: Any) -> list[int]:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"the text to check must be some text, not {text!r}")
    return loaded.for_answer(text).answer_ids(CAPTION, text)


def check_texts(
    loaded: LoadedModel, inputs: Any, texts: Sequence[Sequence[int]], calibration: Calibration | None = None
) -> list[Answer]:
    """`inputs` is one prompt that asks `CAPTION`, and `texts` come from `text_ids`. They share its one prefill."""
    require_checker(loaded)
    anatomy, config = examine(loaded.model), None if calibration else VAUQConfig(replay="cached")
    plan = for_checking(ScoringPlan.make(anatomy, config, calibration, loaded.processor, claims=True))
    recorder = tracing.record_prompts(loaded.model, anatomy, for_generation(anatomy, inputs), plan.spec)
    return plan.score(tracing.read_answers(recorder, texts, [0] * len(texts)))
