"""The decoder's arguments for the rows of a side pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels.engine.packing import PackedSegments
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import CACHE, Anatomy
from uqkernels.hf.observe import caches
from uqkernels.hf.observe.embedding import embed
from uqkernels.hf.observe.prompt import DEEPSTACK, RecordedPrompt


def packed_inputs(tokens: Mapping[str, Tensor], positions: Tensor, deepstack: Sequence[Tensor]) -> dict[str, Any]:
    """For T rows with no cache. `tokens` has `inputs_embeds`, and each of `deepstack` is [T, hidden]."""
    embeds = tokens["inputs_embeds"]
    # Attention takes its mask from the tap. This one stops the decoder from building another.
    mask = Mask((1, 1, embeds.shape[1], embeds.shape[1]), embeds.dtype, embeds.device)
    inputs = {**tokens, "position_ids": positions, "use_cache": False, "attention_mask": mask}
    if len(deepstack):
        # The decoder indexes its states with the first of these. A mask of the image's rows would wait for the device,
        # so it gets the index of the whole sequence, and zeros to add to the text.
        whole = embeds.new_zeros(1, dtype=torch.int64)
        inputs.update(zip(DEEPSTACK, (whole, [x[None] for x in deepstack]), strict=True))
    return inputs


def decoder_inputs(anatomy: Anatomy, prompt: RecordedPrompt, packed: PackedSegments) -> dict[str, Any]:
    """A batch of one sequence of T rows. A recomputed row gets what the prefill gave it; a new token is embedded."""
    segments, last = packed.segments, prompt.length - 1
    placed = list(zip(packed.starts, segments, strict=False))
    # New tokens count on from the position of the column where they start, or from the prompt's last.
    old, anchors = packed.tensors(
        torch.int64,
        [start + row for start, own in placed for row in range(len(own.recomputed))],
        [column for own in segments for column in (*own.recomputed, *[min(own.start, last)] * len(own.tokens))],
    )
    source = (packed.row_sequence[old], packed.row_column[old])
    ids = packed.token_ids
    tokens = embed(anatomy, ids[None], prompt.per_token)
    for name, recorded in {"inputs_embeds": prompt.embeds, **prompt.per_token}.items():
        tokens[name] = tokens[name].to(recorded.dtype, copy=name != "inputs_embeds")  # one of them may be `ids`
        tokens[name][0, old] = recorded[source]
    embeds = tokens["inputs_embeds"]

    positions = (prompt.positions[..., packed.row_sequence, anchors] + (packed.row_column - anchors)).unsqueeze(-2)
    anatomy.check_positions(prompt.positions, positions)

    recomputes_image = (
        own.recomputed and own.recomputed[0] < prompt.layouts[own.sequence].image_end for own in segments
    )
    added = []
    if prompt.deepstack is not None and any(recomputes_image):
        is_visual, features = prompt.deepstack
        index, chosen = (is_visual.flatten().cumsum(0).view_as(is_visual) - 1)[source], is_visual[source][:, None]
        added = [torch.zeros_like(embeds[0]).index_put((old,), x[index].where(chosen, 0).to(embeds)) for x in features]
    inputs = {**prompt.settings, **packed_inputs(tokens, positions, added)}
    mask = inputs["attention_mask"]
    if "chunked_attention" in anatomy.layer_kinds:  # the function that makes those masks takes none of ours
        mask = dict.fromkeys(anatomy.layer_kinds, mask)
    if anatomy.recurrent or prompt.cache is None:
        (segment,) = segments
        mask = (torch.ones_like(ids, dtype=torch.bool) if packed.row_mask is None else packed.row_mask)[None]
        if segment.prefix:  # a closing step, which goes on from the state that generation ended in
            inputs.update({CACHE: caches.fork_states(anatomy, prompt.cache, packed.sequence), "use_cache": True})
    return {**inputs, "attention_mask": mask}
