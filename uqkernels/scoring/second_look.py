"""A second look: a borderline claim is tested again on an enlarged crop of the place that it points to."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.errors import InputError
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.photos import placed_tokens
from uqkernels.hf.models.template import question_template, require_questions
from uqkernels.hf.observe import tracing
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.claims import doubt, questions
from uqkernels.scoring.claims.asking import Asking
from uqkernels.scoring.claims.claim import Claim, Mention
from uqkernels.scoring.claims.questions import QuestionAndAnswer
from uqkernels.view import heat

# The doubts within which a second look can change the verdict, and a crop's width and height as shares of the photo's.
_BORDERLINE = {"object": (0.25, 0.75), "field": (0.03, 0.5)}
_SHAPES = {"object": (0.5, 0.5), "field": (0.7, 0.3)}
_MOST_CROPS = 12


class _Crop(NamedTuple):
    image: int
    box: heat.Box
    of_text: bool


def is_borderline(claim: Claim) -> bool:
    low, high = _BORDERLINE.get(claim.kind, (1, 0))
    return low <= claim.doubt <= high and any(claim.image_attention)


def _crop(claim: Claim, boxes: Sequence[np.ndarray]) -> _Crop:
    """Crops start at multiples of half their size, so that claims which point near each other share one."""
    heats = np.split(np.array(claim.image_attention), np.cumsum([len(own) for own in boxes[:-1]]))
    image = int(np.argmax([own.mean() for own in heats]))
    x0, y0, x1, y1 = heat.pointed_box(boxes[image], heats[image].tolist()) or (0, 0, 1, 1)
    width, height = _SHAPES[claim.kind]
    left, top = (
        min(max(round(2 * centre / side - 1) * side / 2, 0), 1 - side)
        for centre, side in (((x0 + x1) / 2, width), ((y0 + y1) / 2, height))
    )
    return _Crop(image, (left, top, left + width, top + height), claim.kind == "field")


def _question(claim: Claim) -> QuestionAndAnswer:
    if claim.kind == "field":
        return QuestionAndAnswer(questions.read_again(claim.name), claim.text)
    return QuestionAndAnswer(questions.check(claim.name), True)


def _odds(loaded: LoadedModel, photo: Image.Image, crop: _Crop, claims: Sequence[Claim]) -> list[float]:
    """The log-odds that the crop bears out each of `claims`. It takes one pass of the vision tower."""
    box = tuple(np.multiply(crop.box, photo.size * 2))
    enlarged = photo.resize((max(round(2 * (box[2] - box[0])), 1), max(round(2 * (box[3] - box[1])), 1)), box=box)
    # A document is read in many tiles, and a few of its lines need only one.
    loaded, anatomy = replace(loaded, resolution=None) if crop.of_text else loaded, examine(loaded.model)
    inputs = loaded.prompts([[enlarged]], [questions.CAPTION])
    prompt = tracing.record_prompts(loaded.model, anatomy, inputs, CaptureSpec(())).prompt
    asked = {Mention(own.start, own.stop, own.kind): [("second_look", _question(own))] for own in claims}
    asking = Asking(prompt.layouts[0], question_template(anatomy, loaded.processor), asked)
    found = asking.signals(TransformersEngine(anatomy, prompt).run(asking.segments))
    return [own["second_look"] for own in found.values()]


def require_second_look(loaded: LoadedModel, calibration: Calibration | None) -> None:
    require_questions(loaded, "a second look")
    if calibration is not None and calibration.rules:
        raise InputError("a second look would change the doubts that this calibration has set: use one or the other")


def look_again(
    loaded: LoadedModel, images: Sequence[Image.Image], answer: Answer, wanted: Callable[[Claim], bool] = is_borderline
) -> Answer:
    """`answer`, whose borderline claims have the signal `second_look` and a new doubt. `loaded` made its prompt."""
    claims, by_crop = list(answer.claims or ()), defaultdict[_Crop, list[int]](list)
    chosen = sorted((i for i, own in enumerate(claims) if wanted(own)), key=lambda i: abs(claims[i].doubt - 0.5))
    if not chosen:
        return answer
    boxes = placed_tokens(loaded, images, len(answer.image_attention))
    for index in chosen:
        by_crop[_crop(claims[index], boxes)].append(index)
    for crop, indices in list(by_crop.items())[:_MOST_CROPS]:
        own = [claims[index] for index in indices]
        for index, claim, odds in zip(indices, own, _odds(loaded, images[crop.image], crop, own), strict=True):
            claims[index] = doubt.DEFAULT.judge(replace(claim, signals={**claim.signals, "second_look": odds}))
    lacks_a_field = answer.doubt == 1
    return replace(answer, claims=claims, doubt=1.0 if lacks_a_field else doubt.overall(claims, answer.token_logprob))
