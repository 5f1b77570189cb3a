"""The check for whole captions: ask the model whether the image shows each one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from uqkernels.errors import UnsupportedError
from uqkernels.hf.branches.shared_prompts import SharedPrompts, require_side_passes
from uqkernels.hf.models.template import QuestionTemplate, question_template
from uqkernels.scoring.claims.asking import check_odds, check_segment
from uqkernels.scoring.claims.questions import shows


def require_template(model: Any, processor: Any) -> QuestionTemplate:
    """Raises for a model that cannot be asked about a cached image."""
    template = question_template(require_side_passes(model), processor)
    if template is None:
        raise UnsupportedError("the check needs a chat template that puts the question after the image")
    return template


def check_captions(model: Any, inputs: Mapping[str, Any], captions: Sequence[str], processor: Any) -> list[float]:
    """For each caption, the log-odds of "yes" over "no". `inputs` holds one prompt, of which only the image is used.

    All the questions go through the decoder in one pass, and equal captions get equal scores.
    """
    template, engine = require_template(model, processor), SharedPrompts(model, inputs).require_engine()
    (layout,), questions = engine.prompt.layouts, [shows(caption.strip()) for caption in captions]
    distinct = list(dict.fromkeys(questions))
    readings = engine.run([check_segment(layout, template, question) for question in distinct])
    odds = torch.stack([check_odds(template, reading) for reading in readings])
    if not odds.isfinite().all():
        raise UnsupportedError("the model gave NaN or infinity for the check; float16 may have overflowed")
    by_question = dict(zip(distinct, odds.tolist(), strict=True))
    return [by_question[question] for question in questions]
