"""A `Chooser` on `generate()` itself, for a model that the loop does not know, such as one with recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels.engine.loop import Chooser, Processor
from uqkernels.engine.transfers import to_host
from uqkernels.hf import patching
from uqkernels.hf.models.anatomy import unwrap

# The chooser picks every token, so `generate()` only runs the model and its logits processors.
ONLY_THE_MODEL = {"do_sample": False, "num_beams": 1, "stop_strings": None}


def steer(model: Any, chooser: Chooser, logits_processor: Sequence[Processor] = (), **arguments: Any) -> None:
    """Run `generate(**arguments)` until `chooser` has ended every answer."""
    latest: dict[str, Any] = {}

    # A logits processor gets the logits after any penalty. A hook would do, but would count as the user's own.
    def keep_logits(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        latest["logits"] = outputs.logits[:, -1]
        return original(outputs, *args, **kwargs)

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        latest["chosen"] = chosen = chooser.choose(ids, latest.pop("logits"), scores)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen[0][:, None], 0.0)

    def stop(ids: Tensor, scores: Any, **_: Any) -> Tensor:
        endings = chooser.accept(*to_host(*latest["chosen"]))
        return torch.tensor([ending is not None for ending in endings], device=ids.device)

    with patching.override(unwrap(model), "_update_model_kwargs_for_generation", keep_logits):
        model.generate(
            **{**ONLY_THE_MODEL, **arguments}, logits_processor=[*logits_processor, force], stopping_criteria=[stop]
        )
