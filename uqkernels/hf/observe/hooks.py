"""Where an observation attaches to a model.

`generate` has no public hook that sees raw logits or tells which rows have stopped, so a few methods of its loop
are overridden for the observing thread. They run outside any compiled region. Only the decoder's entry can be
inside one, and what happens there depends on nothing but the call's arguments.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from uqkernels.errors import InputError
from uqkernels.hf import patching
from uqkernels.hf.backend import TAP
from uqkernels.hf.models.anatomy import Anatomy

# Each method of the generation loop, and the observer's method that handles it.
_HANDLERS = {
    "_prepare_model_inputs": "on_model_inputs",
    "_get_stopping_criteria": "on_start",
    "_get_candidate_generator": "on_assisted_decoding",
    "get_compiled_call": "on_compile",
    "_prefill": "on_prefill",
    "prepare_inputs_for_generation": "on_inputs",
    "_update_model_kwargs_for_generation": "on_outputs",
}
_OBSERVING: set[tuple[int, int]] = set()  # the ids of a model and a thread


def _enter_decoder(module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tap = kwargs.get(TAP)
    return tap.enter_decoder(args, kwargs) if tap is not None and hasattr(tap, "enter_decoder") else None


def _call_decoder(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _enter_decoder(None, args, kwargs) or (args, kwargs)
    return original(*args, **kwargs)


def hook_decoder(decoder: nn.Module) -> None:
    """Install a permanent pre-hook that shows the decoder's inputs to the tap. `torch.compile` can trace it."""
    decoder.register_forward_pre_hook(_enter_decoder, with_kwargs=True, prepend=True)


def decoder_inputs_shown(decoder: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Show the decoder's inputs to the call's tap, whose `enter_decoder` may replace them.

    The tap sees them before the user's own hooks do, since a side pass goes through those hooks again.
    """
    hooks: Any = decoder._forward_pre_hooks
    for place, (key, hook) in enumerate(list(hooks.items())):
        if hook is _enter_decoder:
            if place:  # the user has since put a hook in front of it
                hooks.move_to_end(key, last=False)
            return contextlib.nullcontext()
    return patching.override(decoder, "_call_impl", _call_decoder)


@contextlib.contextmanager
def observing(anatomy: Anatomy, observer: Any) -> Iterator[None]:
    """Route this thread's `generate` calls on the model through `observer`."""
    key = (id(anatomy.model), threading.get_ident())
    if key in _OBSERVING:
        raise InputError("this thread is already observing this model: observations cannot be nested")
    methods = ((anatomy.model, name, getattr(observer, handler)) for name, handler in _HANDLERS.items())
    try:
        _OBSERVING.add(key)
        with patching.override_all(methods), decoder_inputs_shown(anatomy.decoder):
            yield
    finally:
        _OBSERVING.discard(key)
