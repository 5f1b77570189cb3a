"""Holds an engine's scores to the definition, as the stock transformers model computes it."""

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


@torch.no_grad()
def _cached_replay(model: Any, inputs: Any, ids: Sequence[int], core: Sequence[int]) -> dict[str, Any]:
    """The rows after the last image cannot see the `core`. Those before them keep the keys of the unmasked prompt."""
    whole, start = with_answer(model, inputs, ids), image_columns(model, inputs["input_ids"])[-1] + 1
    by_token = [name for name in whole if name.endswith(("input_ids", "position_ids", "type_ids", "attention_mask"))]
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


def _expected(model: Any, inputs: Any, answer: Answer) -> Any:
    ids, config = answer.token_ids, answer.config
    assert config.layers is not None and config.mask_ratio is not None
    whole, but_last = (
        definition(model, inputs, own, config.layers, config.mask_ratio, answer.core) for own in (ids, ids[:-1] or ids)
    )
    return whole._replace(image_attention=but_last.image_attention, **_cached_replay(model, inputs, ids, answer.core))


def check_engine(llm: Any) -> list[dict[str, Any]]:
    """As `check_model`. It shuts `llm` down, to make room for the stock model."""
    config = llm.llm_engine.vllm_config
    checkpoint, turns = Checkpoint(config), [Turn("user", [drawn_shapes(), "What shapes are in this image?"])]
    prompt = offline.prompt_of(checkpoint.loaded, turns)
    (generated,) = offline.generate(llm, prompt, SamplingParams(max_tokens=8, temperature=0), use_tqdm=False)
    (given,) = offline.score(llm, prompt, [generated.token_ids], use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()

    dtype = str(checkpoint.dtype).removeprefix("torch.")
    model = load(checkpoint.name_or_path, dtype=dtype, revision=config.model_config.revision, attention=None).model
    inputs = checkpoint.loaded.encode([turns]).to(model.device)
    # The stock model has neither an FP8 cache nor vLLM's kernels for quantised weights.
    tolerance = TOLERANCE[torch.bfloat16 if checkpoint.rounds_more else checkpoint.dtype]
    calls = (("generate", generated), ("score", given))
    return [one for call, own in calls for one in compared(call, own, _expected(model, inputs, own), tolerance)]
