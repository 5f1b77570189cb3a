"""What the report draws for an item. It is stored in the item's row, since `eval` has no model and no images."""

import base64
import io

import torch
from torch import Tensor

from uqkernels.baselines import Batch
from uqkernels.errors import UnsupportedError
from uqkernels.evaluation.run.results import Row
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.vauq import heatmap
from uqkernels.vauq.answer import Answer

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


def pictures(batch: Batch, index: int, answer: Answer, with_heatmap: bool) -> Row:
    """The columns of answer `index`: `box_attention` if its question has boxes, and `heatmap`, a JPEG in base64."""
    question, prompt = batch.questions[index], batch.trace.prompt
    if not question.images or not (question.boxes or with_heatmap):
        return {}
    try:
        tokens = token_boxes(batch.loaded, question.images)
        row: Row = {}
        if question.boxes:
            mass = batch.sums().mass[index].mean(1)[:, prompt.is_image[index]].cpu() / len(answer.token_ids)
            found = box_attention(mass[:, : len(tokens[0])], tokens[0].float(), torch.tensor(question.boxes))
            row["box_attention"] = found and {"layers": list(batch.trace.spec.layers), **found}
        if with_heatmap:
            core = set(answer.core)
            positions = prompt.is_image[index, prompt.present[index]].nonzero()[:, 0].tolist()
            in_core = [position in core for position in positions]
            picture = heatmap.draw(question.images, tokens, answer.image_attention, in_core).convert("RGB")
            picture.thumbnail((_HEATMAP_SIDE * 2, _HEATMAP_SIDE))
            picture.save(file := io.BytesIO(), "JPEG", quality=70)
            row["heatmap"] = base64.b64encode(file.getvalue()).decode()
    except UnsupportedError:  # a model whose tokens we cannot place in the image
        return {}
    return row
