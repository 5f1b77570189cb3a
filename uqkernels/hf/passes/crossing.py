"""A side pass of an encoder-decoder, whose decoder sees the image through cross-attention.

The encoder does not run again. The decoder reads its short sequence from the start, and a hidden column is a key that
its cross-attention does not see. `observe/encoded.py` has the layout of the columns.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from uqkernels.engine.packing import PackedSegments
from uqkernels.engine.segments import PassOptions, Reading, Segment
from uqkernels.hf import patching
from uqkernels.hf.backend import TAP, Call
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import RecordedPrompt
from uqkernels.hf.passes import head


class _CrossTap:
    def __init__(self, visible: Tensor, rows: list[range], options: PassOptions, mass: Tensor) -> None:
        self.visible, self.rows, self.options, self.mass = visible, rows, options, mass
        self.layers = 0

    def passed_to(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **{**kwargs, TAP: self})

    def attend(self, call: Call) -> Tensor:
        if not isinstance(call.mask, Mask) or call.mask.causal or call.k.shape[2] != len(self.visible):
            return call.run()
        layer, self.layers = self.layers, self.layers + 1
        call = replace(call, mask=self.visible.to(call.q.device)[None, None, None])
        if layer in (layers := self.options.mass_layers):
            for line, rows in zip(self.mass, self.rows, strict=True):
                by_head = call.received(rows).to(line.device)
                own = line[layers.index(layer)] if self.options.mass_by_head else line
                own[..., : len(self.visible)] += by_head if self.options.mass_by_head else by_head.sum(0)
        return call.run()


def cross_pass(anatomy: Anatomy, prompt: RecordedPrompt, segment: Segment, options: PassOptions) -> Reading:
    """`segment` starts from the prompt's first column, as those of a layout that is `recurrent` do."""
    packed, encoded = PackedSegments([segment], prompt.embeds.device), prompt.embeds.shape[1]
    skipped = encoded - segment.columns[0]  # the segment's rows that are the encoder's
    ids = torch.cat([prompt.ids[segment.sequence, encoded:], packed.tensor(segment.tokens)])
    visible = packed.tensor((column not in segment.hidden for column in range(encoded + len(ids))), torch.bool)
    heads = (len(options.mass_layers), anatomy.text_config.num_attention_heads) if options.mass_by_head else ()
    mass = torch.zeros((len(segment.mass_rows), *heads, prompt.length), dtype=torch.float32, device=packed.device)
    mass_rows = [range(rows.start - skipped, rows.stop - skipped) for rows in segment.mass_rows]
    tap, layers = _CrossTap(visible[:encoded], mass_rows, options, mass), options.state_layers
    # VisionEncoderDecoder sorts keywords between its halves by their prefix.
    keyword = f"decoder_{TAP}" if anatomy.model.config.model_type == "vision-encoder-decoder" else TAP
    # GPT-2 does not hand its keyword arguments to its cross-attention.
    unreached = (module for module in anatomy.decoder.modules() if vars(module).get("is_cross_attention"))
    with patching.override_all((module, "forward", tap.passed_to) for module in unreached):
        output = anatomy.model(
            encoder_outputs=BaseModelOutput(prompt.embeds[segment.sequence, None]),
            decoder_input_ids=ids[None],
            decoder_attention_mask=visible[None, encoded:].long(),
            use_cache=False,
            output_hidden_states=bool(layers and segment.state_rows),
            **{keyword: tap},
        )
    if tap.layers != anatomy.depth:
        raise anatomy.refuse("layers whose cross-attention does not call the attention backend once each")
    predictions, states = head.Predictions.none(packed.device), prompt.embeds[:0]
    if segment.predicting:
        logits = output.logits.to(packed.device)[0, packed.predicting - skipped]
        predictions = head.from_logits(logits, packed, options.likeliest)
    if layers and segment.state_rows:
        chosen = (output.decoder_hidden_states[layer].to(packed.device) for layer in layers)
        states = torch.stack([x[0, packed.state_rows - skipped] for x in chosen], 1)
    return Reading(*predictions, mass, states)
