"""The prompt of an encoder-decoder, laid out in columns as a decoder-only model's is.

The encoder's N outputs come first, and then the tokens that the decoder starts from. The image tokens are those of the
N that came from the image, which for Donut is all of them.
"""

from typing import Any

import torch
from torch import Tensor

from uqkernels.engine.planning import PromptLayout
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt


def encoded_prompt(anatomy: Anatomy, source: Tensor, start: Tensor, kwargs: dict[str, Any]) -> RecordedPrompt:
    """`source` is what the encoder read, ids or pixels, `start` the decoder's first ids, and `kwargs` `generate`'s."""
    states = kwargs["encoder_outputs"][0].to(anatomy.device)
    start, (batch, length) = start.to(states.device), states.shape[:2]
    ids = start.new_zeros(batch, length)
    is_image = torch.ones_like(ids, dtype=torch.bool)
    if not source.is_floating_point():
        ids = source.to(ids.device).repeat_interleave(batch // len(source), 0)
        if ids.shape[1] != length:
            raise anatomy.refuse("an encoder whose output does not match input_ids token for token")
        is_image = torch.isin(ids, ids.new_tensor(anatomy.image_tokens))
    elif anatomy.model.main_input_name != "pixel_values":
        raise anatomy.refuse("inputs_embeds alone: pass input_ids, which are needed to find the image tokens")

    def shown(name: str, like: Tensor) -> Tensor:
        if (mask := kwargs.get(name)) is None:
            return torch.ones_like(like, dtype=torch.bool)
        return mask[:, : like.shape[1]].to(like.device, torch.bool)  # under assisted decoding it covers a draft too

    present = torch.cat([shown("attention_mask", ids), shown("decoder_attention_mask", start)], 1)
    ids, is_image = torch.cat([ids, start], 1), torch.cat([is_image, torch.zeros_like(start, dtype=torch.bool)], 1)
    # With no `image_end`, claims get no signals from the image: their weights were not made for cross-attention.
    layouts = [
        PromptLayout(sequence, ids.shape[1], padding=frozenset(padding.nonzero()[:, 0].tolist()), recurrent=True)
        for sequence, padding in enumerate((~present).cpu())
    ]
    autocast = torch.get_autocast_dtype(ids.device.type) if torch.is_autocast_enabled(ids.device.type) else None
    return RecordedPrompt(
        ids, present, is_image & present, states, torch.zeros_like(ids), None, {}, {}, {}, None, layouts,
        autocast=autocast,
    )  # fmt: skip
