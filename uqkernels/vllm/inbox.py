"""The front end's side of the exchange: ordering a score with a request, and taking it off that request's output."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

from uqkernels.vllm import versions
from uqkernels.vllm.jobs import Order, Result
from uqkernels.vllm.settings import KEY, require_plugins


class Results(dict[int, Result]):
    """The result of each of a request's choices, which arrives just before that choice ends."""

    def __missing__(self, index: int) -> Result:
        return {"error": "the engine ended the request without scoring it"}


class Inbox:
    """Sees each output of `engine` before vLLM does, which would keep the extra data of only one of n choices."""

    def __init__(self, engine: Any) -> None:
        versions.check()
        require_plugins(engine.vllm_config)
        self._waiting: weakref.WeakValueDictionary[str, Results] = weakref.WeakValueDictionary()
        self._outputs = engine.output_processor
        self._process, self._outputs.process_outputs = self._outputs.process_outputs, self._take_results

    @classmethod
    def of(cls, engine: Any) -> "Inbox":
        """The one inbox of an `LLMEngine` or an `AsyncLLM`."""
        owner = getattr(engine.output_processor.process_outputs, "__self__", None)
        return owner if isinstance(owner, cls) else cls(engine)

    def _take_results(self, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.kv_transfer_params and KEY in output.kv_transfer_params:
                result, output.kv_transfer_params = output.kv_transfer_params[KEY], None
                state, results = (
                    self._outputs.request_states.get(output.request_id),
                    self._waiting.get(result["ticket"]),
                )
                if state is not None and results is not None:  # otherwise the client has left
                    results[state.request_index] = result
        return self._process(outputs, *args, **kwargs)

    def order(self, **wishes: Any) -> tuple[dict[str, Any], Results]:
        """What to add to a request's `extra_args`, and where its results will arrive, for as long as that is kept."""
        order, results = Order(ticket=secrets.token_hex(16), **wishes), Results()
        self._waiting[order.ticket] = results
        return {KEY: order.model_dump(exclude_defaults=True)}, results
