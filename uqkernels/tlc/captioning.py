"""Scoring given captions, and generating one by re-ranking beams."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.errors import InputError
from uqkernels.hf.branches import beams, given_captions
from uqkernels.hf.branches.beams import Continuations
from uqkernels.hf.branches.shared_prompts import SharedPrompts, require_side_passes
from uqkernels.tlc import doubts, spans
from uqkernels.tlc.confidence import algebraic, concept_spans
from uqkernels.tlc.config import MAX_NEW_TOKENS, TLCConfig, threshold_of
from uqkernels.tlc.estimator import Estimator
from uqkernels.tlc.results import Caption, Reranking, Span, reduce_values, spread


def _before_end(found: Continuations, ends: Collection[int]) -> Tensor:
    """bool [B, n, T]: a caption's tokens, less a closing end token."""
    place = torch.arange(found.tokens.shape[2], device=found.tokens.device)
    is_end = torch.isin(found.tokens, found.tokens.new_tensor(list(ends)))
    last = found.lengths[..., None] - 1
    return (place < last) | ((place == last) & ~is_end)


def _learned(prompts: SharedPrompts, found: Continuations, estimator: Estimator) -> Tensor:
    assert found.states is not None
    rows = zip(prompts.features, prompts.feature_mask, found.states, _before_end(found, prompts.ends), strict=True)
    learned = [
        estimator.confidence(image[visible].expand(len(states), -1, -1), states, token_mask=real)
        for image, visible, states, real in rows
    ]
    return torch.stack(learned).to(found.tokens.device)


@torch.no_grad()
def _measure(
    prompts: SharedPrompts, found: Continuations, config: TLCConfig, tokenizer: Any
) -> tuple[Tensor, list[list[list[Span]]] | None]:
    """Each token's confidence, float32 [B, n, T]. "doubt" finds each caption's objects too."""
    if config.estimator is not None:
        return _learned(prompts, found, config.estimator), None
    if config.confidence != "doubt":
        return algebraic(config, found.logprob, found.entropy, found.logsumexp), None
    captions = [
        [ids[:length] for ids, length in zip(*own, strict=True) if length]
        for own in zip(found.tokens.tolist(), found.lengths.tolist(), strict=True)
    ]
    objects, (_, count, width) = doubts.objects_in_captions(prompts, captions, tokenizer), found.tokens.shape
    objects = [own + [[]] * (count - len(own)) for own in objects]
    return found.logprob.new_tensor([[spread(named, width) for named in own] for own in objects]), objects


def _captions(
    prompts: SharedPrompts, found: Continuations, config: TLCConfig, tokenizer: Any
) -> tuple[list[list[Caption]], Tensor]:
    """Each prompt's captions, and their tokens' confidences as one tensor [B, n, T]."""
    confidence, objects = _measure(prompts, found, config, tokenizer)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor will do
    real = torch.arange(found.tokens.shape[2], device=found.tokens.device) < found.lengths[..., None]
    scores = torch.where(real, found.logprob, 0.0).sum(-1) if found.scores is None else found.scores

    def one(
        row: int, index: int, ids: list[int], length: int, scored: int, values: list[float], score: float
    ) -> Caption:
        values = values[:scored]
        text, offsets = (None, []) if tokenizer is None else spans.decode(tokenizer, ids[:scored])
        named = concept_spans(config, text or "", offsets, values) if objects is None else objects[row][index]
        chosen = values[1:] if ids[0] == prompts.opener else values  # the model has no say in a forced token
        return Caption(ids[:length], values, reduce_values(chosen, config.caption_reduce), score, text, offsets, named)

    columns = (found.tokens, found.lengths, _before_end(found, prompts.ends).sum(-1), confidence, scores)
    return [
        [one(row, index, *beam) for index, beam in enumerate(zip(*own, strict=True)) if beam[1]]
        for row, own in enumerate(zip(*(column.tolist() for column in columns), strict=True))
    ], confidence


def rerank(prompts: SharedPrompts, found: Continuations, config: TLCConfig, tokenizer: Any) -> list[Reranking]:
    threshold, (described, confidence) = threshold_of(config), _captions(prompts, found, config, tokenizer)
    _, count, width = confidence.shape
    numbered = [
        [spans.number((range(s.start, s.stop) for s in beam.spans), width) for beam in own]
        + [[-1] * width] * (count - len(own))
        for own in described
    ]
    span_ids = torch.tensor(numbered, dtype=torch.int32, device=confidence.device)
    choice = ops.beam_rerank(confidence, span_ids, threshold, config.span_reduction, valid=found.lengths > 0)
    return [
        Reranking(own[index] if accepted or not config.abstain else None, index, accepted, threshold, own)
        for own, index, accepted in zip(described, choice.index.tolist(), choice.accepted.tolist(), strict=True)
    ]


def with_threshold(model: Any, config: TLCConfig) -> TLCConfig:
    """`config` with its default threshold filled in. Refuses "doubt" for a model that a side pass cannot run."""
    if config.confidence == "doubt":
        require_side_passes(model)
    return replace(config, threshold=threshold_of(config))


def read_prompts(
    model: Any, inputs: Mapping[str, Any], config: TLCConfig, tokenizer: Any, **options: Any
) -> SharedPrompts:
    """Run the prompts, and keep what `config`'s confidence needs of them."""
    if config.confidence == "doubt":
        if not hasattr(tokenizer, "image_processor"):
            raise InputError('confidence="doubt" needs the processor as tokenizer=, to ask about each object')
        options["state_layer"] = doubts.scoring_plan(require_side_passes(model), tokenizer).spec.prompt_layer
    if config.estimator is not None:
        config.estimator.check_captioner(model)
    return SharedPrompts(model, inputs, features=config.estimator is not None, **options)


def caption(
    model: Any,
    inputs: Mapping[str, Any],
    config: TLCConfig | None = None,
    *,
    tokenizer: Any,
    max_new_tokens: int = MAX_NEW_TOKENS,
    **generate_options: Any,
) -> list[Reranking]:
    """Search beams for each prompt, and choose the first whose concepts all reach the threshold.

    Args:
        inputs: the processor's output, padded on either side.
        tokenizer: the model's tokenizer or processor, to find the concepts in the beams. "doubt" needs the
            processor.
        generate_options: passed to `generate()`, for its logits processors and `early_stopping`.
    """
    config = with_threshold(model, config or TLCConfig())
    if tokenizer is None:
        raise InputError("caption needs the tokenizer, to find the concepts in the beams")
    prompts = read_prompts(model, inputs, config, tokenizer, max_new_tokens=max_new_tokens, **generate_options)
    found = beams.search(prompts, config.beams, config.length_penalty, states=config.estimator is not None)
    return rerank(prompts, found, config, tokenizer)


def _as_lists(value: Any) -> Any:
    if isinstance(value, str):
        raise InputError("captions are given as token ids, not as text")
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_as_lists(item) for item in value] if isinstance(value, Sequence) else value


def token_confidence(
    model: Any, inputs: Mapping[str, Any], caption_ids: Any, config: TLCConfig | None = None, *, tokenizer: Any = None
) -> list[Any]:
    """Score given captions. Each image is read once, however many captions it has.

    Args:
        caption_ids: one list of token ids for each prompt, or a list of such lists for each.
        tokenizer: adds each caption's text and spans.

    Returns:
        A `Caption` for each list of ids, nested as `caption_ids` is.
    """
    config, given = config or TLCConfig(), _as_lists(caption_ids)
    if not isinstance(given, list) or not all(isinstance(own, list) for own in given):
        raise InputError("caption_ids must hold a list of token ids for each prompt")
    nested = any(own and isinstance(own[0], list) for own in given)
    captions = given if nested else [[own] for own in given]
    for ids in (ids for own in captions for ids in own):
        if not ids or not isinstance(ids, list) or not all(isinstance(token, int) for token in ids):
            raise InputError(f"a caption must be a list of one or more token ids, not {ids!r}")
    prompts = read_prompts(model, inputs, config, tokenizer)
    if len(captions) != len(prompts):
        raise InputError(
            f"caption_ids has {len(captions)} entries for {len(prompts)} prompts; "
            "put several captions for one prompt in a list of their own"
        )
    found = given_captions.force(prompts, captions, states=config.estimator is not None)
    described, _ = _captions(prompts, found, config, tokenizer)
    return described if nested else [own[0] for own in described]
