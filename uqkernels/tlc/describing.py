"""Long descriptions, re-ranked sentence by sentence. This runs a batch of searches, each of which is a `Search`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import inf

from uqkernels import ops
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.branches.shared_prompts import SharedPrompts
from uqkernels.hf.loop.drafts import Drafts, Prefix
from uqkernels.tlc.captioning import read_prompts, with_threshold
from uqkernels.tlc.config import DESCRIPTION_TOKENS, TLCConfig
from uqkernels.tlc.doubts import Sentence, SentenceJudge
from uqkernels.tlc.drafting import FindObjects, NextToken, Request, Search, Step
from uqkernels.tlc.results import Description

_TOKENS_A_STEP = 8  # the greedy one, and those from which another draft may go on


def _next_tokens(prompts: SharedPrompts, cache: Drafts, asked: Mapping[int, NextToken]) -> list[Step]:
    """One greedy step for each of the prompts that asked."""
    logits = cache.logits([Prefix(row, request.token_ids) for row, request in asked.items()])
    scores = logits.to(torch.float32, copy=True)
    for own, (row, request) in zip(scores, asked.items(), strict=True):
        own.copy_(prompts.processed(row, request.token_ids, own))
    best, tokens = scores.topk(min(_TOKENS_A_STEP, scores.shape[1]))
    if not (best[:, 0] > -inf).all():
        raise InputError("no token has a finite score: the logits are NaN, or the options forbid every token")
    stats = ops.token_stats(logits)
    logprobs = logits.gather(1, tokens).float() - stats.logsumexp[:, None]
    columns = (tokens, logprobs, (best > -inf).sum(1), stats.entropy, stats.logsumexp)
    return [
        Step(ids[0], values[0], entropy, logsumexp, list(zip(ids, values, strict=True))[1:allowed])
        for ids, values, allowed, entropy, logsumexp in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _sentence(row: int, request: FindObjects) -> Sentence:
    tokens, logprob, entropy, *_ = map(list, zip(*request.steps, strict=True))
    return Sentence(row, tokens, entropy, logprob, request.aligned)


@torch.no_grad()
def describe(
    model: Any,
    inputs: Mapping[str, Any],
    config: TLCConfig | None = None,
    *,
    tokenizer: Any,
    max_new_tokens: int = DESCRIPTION_TOKENS,
    **generate_options: Any,
) -> list[Description]:
    """Write a long answer to each prompt, in which every object reaches the threshold.

    Each sentence is written greedily. If it names an object below the threshold, it is cut short before that
    object or started in another way, in up to `config.drafts` drafts. If no draft passes, the description ends
    before that sentence.

    Args:
        inputs: the processor's output, padded on either side.
        config: by default, `TLCConfig(confidence="doubt")`.
        tokenizer: the model's processor. Its tokenizer is enough for any confidence but "doubt".
        generate_options: passed to `generate()`, for its logits processors.
    """
    config = config or TLCConfig(confidence="doubt")
    if config.estimator is not None:
        raise UnsupportedError("TLC-L is trained on whole captions, so it cannot re-rank sentence by sentence")
    config = with_threshold(model, config)
    if tokenizer is None:
        raise InputError("describe needs the tokenizer, to find the sentences and their objects")
    prompts = read_prompts(model, inputs, config, tokenizer, max_new_tokens=max_new_tokens, **generate_options)
    cache = prompts.drafts()
    judge = SentenceJudge(prompts, cache, tokenizer) if config.confidence == "doubt" else None
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    searches = [Search(config, tokenizer, prompts.ends, max_new_tokens).run() for _ in range(len(prompts))]
    pending: dict[int, Request] = {row: next(search) for row, search in enumerate(searches)}
    done: dict[int, Description] = {}
    while pending:
        writing = {row: request for row, request in pending.items() if isinstance(request, NextToken)}
        waiting = {row: request for row, request in pending.items() if isinstance(request, FindObjects)}
        replies: dict[int, Any]
        # A pass has a fixed cost, so finished sentences wait until they are a third of the batch.
        if judge is not None and 3 * len(waiting) >= len(pending):
            replies = dict(zip(waiting, judge.objects([_sentence(*item) for item in waiting.items()]), strict=True))
        else:
            replies = dict(zip(writing, _next_tokens(prompts, cache, writing), strict=True))
        for row, reply in replies.items():
            try:
                pending[row] = searches[row].send(reply)
            except StopIteration as end:
                done[row] = end.value
                del pending[row]
    return [done[row] for row in range(len(prompts))]
