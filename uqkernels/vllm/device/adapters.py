"""Which LoRA adapter a side pass runs with. Left alone, the layers would keep those of the last step's rows."""

import contextlib
import functools
from typing import Any

from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA

from uqkernels.hf import patching


def _base_only(base_layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    return base_layer(*args, **kwargs)


class Adapters:
    """vLLM's `model_runner` selects the adapters again in each of its steps, so nothing needs to be put back."""

    def __init__(self, model_runner: Any, model: nn.Module) -> None:
        self._runner = model_runner
        self._layers = [module for module in model.modules() if isinstance(module, BaseLayerWithLoRA)]

    def select(self, adapter: Any, rows: int, head_rows: int) -> None:
        """Gives `adapter`, or None for the base model, to that many rows of the decoder and of the head.

        On a GPU, vLLM waits here for the device's earlier work, as it does in its own steps when the adapters change.
        """
        if self._layers:
            number = 0 if adapter is None else adapter.lora_int_id
            self._runner._set_active_loras((number,) * head_rows, (number,) * rows, {adapter} - {None})

    def bypassed(self) -> contextlib.AbstractContextManager[None]:
        """Uncompiled code then runs the base model, for any number of rows."""
        return patching.override_all(
            (layer, "forward", functools.partial(_base_only, layer.base_layer)) for layer in self._layers
        )
