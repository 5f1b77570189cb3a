"""The columns from which the report draws an item. They hold nothing of its photos, which `eval` reads itself."""

import torch
from torch import Tensor

from uqkernels.baselines import Question
from uqkernels.errors import UnsupportedError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.run import heat_maps
from uqkernels.files.arrays import unpack
from uqkernels.files.lines import Row
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.grid import Recorded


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


def pictures(
    loaded: LoadedModel, item: Item, question: Question, answer: Answer, recorded: Recorded, with_heatmap: bool
) -> Row:
    """The columns of one answer: `box_attention` if its question has boxes, and `attention_map`."""
    if not question.images or not (question.boxes or with_heatmap):
        return {}
    try:
        tokens = token_boxes(loaded, question.images)
        row: Row = {}
        if question.boxes and recorded.layer_attention is not None:
            mass = torch.tensor(unpack(recorded.layer_attention)).view(len(recorded.layers), -1)
            found = box_attention(mass[:, : len(tokens[0])], tokens[0].float(), torch.tensor(question.boxes))
            row["box_attention"] = found and {"layers": recorded.layers, **found}
        attention = answer.image_attention
        if with_heatmap and sum(map(len, tokens)) == len(attention):
            row["attention_map"] = heat_maps.stored(item, [own.numpy() for own in tokens], attention, recorded.in_core)
    except UnsupportedError:  # a model whose tokens we cannot place in the image
        return {}
    return row
