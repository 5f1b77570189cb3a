"""VAUQ as its authors compute it, in three full passes under eager attention. It is the baseline for our speed.

Park et al. (2026), https://arxiv.org/abs/2602.21054
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels.hf.definition import image_columns, with_answer
from uqkernels.hf.fuse.forward import suspended


@torch.no_grad()
@suspended()
def three_passes(
    model: Any, inputs: Mapping[str, Tensor], answer_ids: Sequence[int], layers: range, mask_ratio: float
) -> tuple[float, float, list[int]]:
    """Entropy, masked entropy and core for one prompt. The model must be set to "eager". `uq.fuse` has no effect here.

    Logits are computed for the answer's rows only, which favours this baseline.
    """
    prompt = inputs["input_ids"]
    shared = {**with_answer(model, inputs, answer_ids), "use_cache": False, "logits_to_keep": len(answer_ids) + 1}

    def entropy(**changes: Any) -> float:
        logits = model(**{**shared, **changes}).logits[0, :-1].float()
        return torch.special.entr(logits.softmax(-1)).sum(-1).mean().item()

    plain = entropy()
    weights = model(**shared, output_attentions=True).attentions
    received = torch.stack([weights[i][0, :, prompt.shape[1] :].float().sum((0, 1)) for i in layers]).sum(0)
    del weights
    image = prompt.new_tensor(image_columns(model, prompt))
    core = image[received[image].topk(max(1, int(len(image) * mask_ratio))).indices]
    return plain, entropy(attention_mask=shared["attention_mask"].index_fill(1, core, 0)), sorted(core.tolist())
