"""`uqkernels doctor --engine vllm`: what scoring costs in an engine, and whether its scores fit the definition."""

import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from vllm import SamplingParams

from uqkernels.api.self_check import TOLERANCE, compared
from uqkernels.files.images import drawn_shapes
from uqkernels.hf.definition import definition, eager_decoder, image_columns, with_answer
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load
from uqkernels.scoring.answer import Answer
from uqkernels.vllm import offline
from uqkernels.vllm.checkpoint import Checkpoint

_ANSWER_TOKENS = 64
_BATCHES, _ROUNDS = (1, 4, 16, 64), 3
_SECONDS = 60  # after this, no more rounds are begun


@torch.no_grad()
def _cached_replay(model: Any, inputs: Any, ids: Sequence[int], core: Sequence[int]) -> dict[str, Any]:
    """The rows after the last image cannot see the `core`. Those before them keep the keys of the unmasked prompt."""
    whole, start = with_answer(model, inputs, ids), image_columns(model, inputs["input_ids"])[-1] + 1
    by_token = [x for x in whole if x == "attention_mask" or x.endswith(("input_ids", "position_ids", "type_ids"))]
    with eager_decoder(model):
        cache = model(**{**whole, **{x: whole[x][..., :start] for x in by_token}}, use_cache=True).past_key_values
        logits = model(
            input_ids=whole["input_ids"][:, start:], position_ids=whole["position_ids"][..., start:],
            attention_mask=whole["attention_mask"].index_fill(1, whole["input_ids"].new_tensor(core), 0),
            past_key_values=cache,
        ).logits  # fmt: skip
    logp = logits[0, -len(ids) - 1 : -1].cpu().double().log_softmax(-1)
    return {
        "token_masked_entropy": torch.special.entr(logp.exp()).sum(-1).tolist(),
        "token_masked_logprob": logp[range(len(ids)), list(ids)].tolist(),
    }


def stock_values(model: Any, inputs: Any, answer: Answer) -> Any:
    """The `Definition` for `answer`. Rounding may swap two tokens at the core's edge, so its own core is hidden."""
    ids, config = answer.token_ids, answer.config
    assert config.layers is not None and config.mask_ratio is not None
    whole, but_last = (
        definition(model, inputs, own, config.layers, config.mask_ratio, answer.core) for own in (ids, ids[:-1] or ids)
    )
    return whole._replace(image_attention=but_last.image_attention, **_cached_replay(model, inputs, ids, answer.core))


def measure_cost(llm: Any) -> list[dict[str, Any]]:
    """For each size of batch, the requests a second with no score, and the shares of that with VAUQ and with claims.

    Each request has an image of its own, so that the prefix cache saves nothing. A share is the median over the rounds.
    """
    loaded, numbers = Checkpoint(llm.llm_engine.vllm_config).loaded, itertools.count()
    params = SamplingParams(max_tokens=_ANSWER_TOKENS, min_tokens=_ANSWER_TOKENS, temperature=0)
    scored = functools.partial(offline.generate, llm)
    ways = {"unscored": llm.generate, "vauq": scored, "claims": functools.partial(scored, claims=True)}

    def seconds(way: str, batch: int) -> float:
        prompts = []
        for number in itertools.islice(numbers, batch):
            (image := drawn_shapes()).putpixel((0, 0), (number % 256, number // 256, 0))
            prompts.append(offline.prompt_of(loaded, [Turn("user", [image, "Describe this image in detail."])]))
        start = time.perf_counter()
        ways[way](prompts, params, use_tqdm=False)
        return time.perf_counter() - start

    seconds("claims", 1)  # a warm-up
    found, deadline = [], time.perf_counter() + _SECONDS
    for batch in _BATCHES:
        rounds: list[dict[str, float]] = []
        while len(rounds) < _ROUNDS and time.perf_counter() < deadline:
            rounds.append({way: seconds(way, batch) for way in ways})
        if rounds:
            shares = {
                way: statistics.median(own["unscored"] / own[way] for own in rounds) for way in ("vauq", "claims")
            }
            rate = batch / statistics.median(own["unscored"] for own in rounds)
            found.append({"batch": batch, "rounds": len(rounds), "requests_per_second": rate, **shares})
    return found


def check_engine(llm: Any) -> list[dict[str, Any]]:
    """As `check_model`. It shuts `llm` down, to make room for the stock model."""
    config = llm.llm_engine.vllm_config
    checkpoint, turns = Checkpoint(config), [Turn("user", [drawn_shapes(), "What shapes are in this image?"])]
    prompt = offline.prompt_of(checkpoint.loaded, turns)
    (generated,) = offline.generate(llm, prompt, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False)
    (given,) = offline.score(llm, prompt, [generated.token_ids], use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()

    dtype = str(checkpoint.dtype).removeprefix("torch.")
    device = "auto" if config.parallel_config.tensor_parallel_size > 1 and torch.cuda.is_available() else None
    revision = config.model_config.revision
    model = load(checkpoint.name_or_path, device=device, dtype=dtype, revision=revision, attention=None).model
    inputs = checkpoint.loaded.encode([turns]).to(model.device)
    # The stock model has neither an FP8 cache nor vLLM's kernels for quantised weights.
    tolerance = TOLERANCE[torch.bfloat16 if checkpoint.rounds_more else checkpoint.dtype]
    calls = (("generate", generated), ("score", given))
    return [one for call, own in calls for one in compared(call, own, stock_values(model, inputs, own), tolerance)]
