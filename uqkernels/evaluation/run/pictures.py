"""What the report draws for an item. It is stored in the item's row, since `eval` has no model and no images."""

import base64
import io

import torch
from torch import Tensor

from uqkernels.baselines import Question
from uqkernels.errors import UnsupportedError
from uqkernels.evaluation.run.grid import Recorded
from uqkernels.evaluation.run.results import Row, unpack
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.vauq import heatmap

_HEATMAP_SIDE = 320


def box_attention(mass: Tensor, tokens: Tensor, boxes: Tensor) -> dict[str, list[float]] | None:
    """By layer, the mean attention that an image token gets inside the evidence and outside it.

    `mass` is [layers, n], `tokens` [n, 4] and `boxes` [m, 4]. A token counts as inside by the largest share of
    it that a box covers, so that evidence smaller than a token still counts.
    """
    real = ~tokens.isnan().any(1)
    mass, tokens = mass[:, real], tokens[real, None]
    sides = torch.minimum(tokens[..., 2:], boxes[:, 2:]) - torch.maximum(tokens[..., :2], boxes[:, :2])
    covered = (sides.clamp(min=0).prod(-1) / (tokens[..., 2:] - tokens[..., :2]).prod(-1)).amax(1).nan_to_num()
    weights = {"inside": covered, "outside": 1 - covered}
    if min(weight.sum() for weight in weights.values()) < 1e-4:
        return None
    return {side: [float(f"{x:.4g}") for x in mass @ w / w.sum()] for side, w in weights.items()}


def pictures(loaded: LoadedModel, question: Question, recorded: Recorded, with_heatmap: bool) -> Row:
    """The columns of one answer: `box_attention` if its question has boxes, and `heatmap`, a JPEG in base64."""
    if not question.images or not (question.boxes or with_heatmap):
        return {}
    try:
        tokens = token_boxes(loaded, question.images)
        row: Row = {}
        if question.boxes and recorded.layer_attention is not None:
            mass = torch.tensor(unpack(recorded.layer_attention)).view(len(recorded.layers), -1)
            found = box_attention(mass[:, : len(tokens[0])], tokens[0].float(), torch.tensor(question.boxes))
            row["box_attention"] = found and {"layers": recorded.layers, **found}
        if with_heatmap:
            attention = recorded.answer.image_attention
            picture = heatmap.draw(question.images, tokens, attention, recorded.in_core).convert("RGB")
            picture.thumbnail((_HEATMAP_SIDE * 2, _HEATMAP_SIDE))
            picture.save(file := io.BytesIO(), "JPEG", quality=70)
            row["heatmap"] = base64.b64encode(file.getvalue()).decode()
    except UnsupportedError:  # a model whose tokens we cannot place in the image
        return {}
    return row
