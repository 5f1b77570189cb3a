"""Holds a model's scores to the definition, as the stock model computes it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from uqkernels.api import generating as api
from uqkernels.files.images import drawn_shapes
from uqkernels.hf.definition import Definition, definition
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.quantisation import rounding
from uqkernels.scoring.answer import Answer

# In 16 bits, two correct passes differ by their rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
_FIELDS = ("token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob", "image_attention")


def compared(call: str, answer: Answer, expected: Definition, tolerance: float) -> Iterator[dict[str, Any]]:
    for field in _FIELDS:
        ours, stock = (np.asarray(getattr(x, field)) for x in (answer, expected))
        scale = stock.max(initial=1e-30) if field == "image_attention" else 1.0
        error = float(np.abs(ours - stock).max(initial=0.0) / scale)
        yield {"call": call, "field": field, "ok": error <= tolerance, "error": error}


def check_model(loaded: LoadedModel) -> list[dict[str, Any]]:
    """One result for each per-token field of `uq.generate` and `uq.score`, with the model's preset."""
    model = loaded.model
    inputs = loaded.prompts([[drawn_shapes()]], ["What shapes are in this image?"])
    (generated,) = api.generate(model, inputs, max_new_tokens=8, do_sample=False, num_beams=1, disable_compile=True)
    (given,) = api.score(model, inputs, [generated.token_ids])
    config, expected = generated.config, None
    results: list[dict[str, Any]] = []
    assert config.layers is not None and config.mask_ratio is not None
    for name, answer in (("generate", generated), ("score", given)):
        # Rounding may swap two tokens at the core's edge, so the attention is compared and the core passed on.
        if expected is None or expected.core != answer.core:
            expected = definition(model, inputs, answer.token_ids, config.layers, config.mask_ratio, answer.core)
        results += compared(name, answer, expected, TOLERANCE[rounding(model)])
    return results
