"""From a pass's last hidden states to token statistics, exactly as the model would get its logits."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from uqkernels import ops
from uqkernels.engine.packing import PackedSegments
from uqkernels.hf import patching
from uqkernels.hf.alterations import is_stock, uncompiled
from uqkernels.hf.backend import TAP
from uqkernels.hf.fuse.linear import multiply
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe import hooks
from uqkernels.hf.passes.tap import PassTap

# Families known to return `lm_head(hidden)` untouched, whose logits `linear_token_stats` need not store.
# Any other model's logits come from its own forward pass, with whatever scaling or capping that applies.
PLAIN_HEAD = {
    "idefics3", "internvl", "llava", "llava_next", "llava_onevision",
    "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl", "smolvlm",
}  # fmt: skip
# Families whose outer model builds the attention masks. From a mask of tokens, that would wait for the device.
_BUILDS_MASKS = {"gemma3"}
_CANDIDATES_AT_ONCE = 2048  # each takes a row of the weights, and a JSON field has hundreds


class Predictions(NamedTuple):
    """The first fields of a `Reading`, for all the segments of a pass."""

    entropy: Tensor
    logprob: Tensor
    logsumexp: Tensor
    likeliest: Tensor
    candidate_logprob: Tensor

    @classmethod
    def none(cls, device: torch.device) -> "Predictions":
        empty = torch.empty(0, dtype=torch.float32, device=device)
        return cls(empty, empty, empty, empty.long(), empty)


def plain_head(anatomy: Anatomy) -> nn.Linear | None:
    """The output projection, if the model's logits are known to be its product with the decoder's last states."""
    model, head = anatomy.model, anatomy.model.get_output_embeddings()
    if model.config.model_type not in PLAIN_HEAD or type(head) is not nn.Linear:
        return None
    around_decoder = {model, model.base_model, head} - {anatomy.decoder}
    return head if type(head.weight) is nn.Parameter and is_stock(*around_decoder) else None


def through_the_model(anatomy: Anatomy, token_ids: Tensor, predicting: Tensor, tap: Any) -> tuple[Tensor, Any]:
    """The logits of the predicting rows from a call of the whole model, hooks included, and the decoder's output."""
    model, outputs = anatomy.model, []

    def last_rows(x: Tensor) -> Tensor:
        return x[..., 0, predicting.to(x.device), None, :]

    def keep_output(decoder: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs.append(output := decoder(*args, **kwargs))
        # As in a decode step, each is the last row of a sequence, where code that edits only that row will find it.
        states = {name: output[name] for name in ("last_hidden_state", "hidden_states") if name in output}
        return type(output)(**{**output, **tree_map_only(Tensor, last_rows, states)})

    def run_eagerly(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return uncompiled(forward)(*args, **kwargs)  # it was compiled for decoding, with other shapes

    builds_masks = model.config.model_type in _BUILDS_MASKS
    decoder_call = "_call_impl" if anatomy.decoder._compiled_call_impl is None else "_compiled_call_impl"
    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.decoder_inputs_shown(anatomy.decoder))
        stack.enter_context(patching.override(anatomy.decoder, decoder_call, keep_output))
        stack.enter_context(patching.override(model, "forward", run_eagerly))
        # These arguments only have to bring the model to its decoder, where the tap swaps in the real ones.
        logits = model._call_impl(
            input_ids=token_ids[None],
            position_ids=tap.inputs["position_ids"],
            attention_mask=tap.inputs["attention_mask"] if builds_masks else torch.ones_like(token_ids)[None],
            use_cache=False,
            **{TAP: tap},
        ).logits
    if len(outputs) != 1 or logits.shape[:2] != (len(predicting), 1):
        raise anatomy.refuse("a forward pass that does not get its logits from one call of its decoder")
    return logits[:, 0].to(token_ids.device), outputs[0]


def from_logits(logits: Tensor, packed: PackedSegments, likeliest: bool) -> Predictions:
    (entropy, logprob, logsumexp), (rows, tokens) = ops.token_stats(logits, packed.targets), packed.candidates()
    assert logprob is not None
    best = logits.argmax(-1) if likeliest else packed.targets[:0]
    return Predictions(entropy, logprob, logsumexp, best, logits[rows, tokens].float() - logsumexp[rows])


def _from_states(hidden: Tensor, head: nn.Linear, packed: PackedSegments) -> Predictions:
    """Stores no logits. Only the candidates' own are worked out again."""
    entropy, logprob, logsumexp = ops.linear_token_stats(hidden, head.weight, packed.targets, bias=head.bias)
    assert logprob is not None
    rows, tokens = packed.candidates()
    pieces = zip(rows.split(_CANDIDATES_AT_ONCE), tokens.split(_CANDIDATES_AT_ONCE), strict=True)
    logits = torch.cat([(hidden[own].float() * head.weight[ids].float()).sum(-1) for own, ids in pieces])
    logits = logits if head.bias is None else logits + head.bias[tokens]
    return Predictions(entropy, logprob, logsumexp, packed.targets[:0], logits - logsumexp[rows])


def from_hidden(hidden: Tensor, head: nn.Linear, packed: PackedSegments, likeliest: bool) -> Predictions:
    """`hidden` has the last states of the predicting rows."""
    hidden = hidden.to(head.weight.dtype)
    return from_logits(multiply(head, hidden), packed, True) if likeliest else _from_states(hidden, head, packed)


def all_logits(anatomy: Anatomy, packed: PackedSegments, tap: PassTap) -> tuple[Tensor, Any]:
    """Run the pass. Returns the logits [predicting, V] themselves, and the decoder's output."""
    head = plain_head(anatomy)
    if head is None:
        return through_the_model(anatomy, packed.token_ids, packed.predicting, tap)
    output = tap.run()
    return multiply(head, output.last_hidden_state[0, packed.predicting].to(head.weight.dtype)), output


def predict(anatomy: Anatomy, packed: PackedSegments, tap: PassTap, likeliest: bool) -> tuple[Predictions, Any]:
    """Run the pass. Returns the statistics of its predicting rows, and the decoder's output."""
    head = plain_head(anatomy)
    if head is None:
        logits, output = all_logits(anatomy, packed, tap)
        return from_logits(logits, packed, likeliest), output
    output = tap.run()
    return from_hidden(output.last_hidden_state[0, packed.predicting], head, packed, likeliest), output
