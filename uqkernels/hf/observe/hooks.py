"""Where an observation attaches to a model. No class is patched, and all of it is inert for other threads.

`generate` has no public hook that sees raw logits or tells which rows have stopped, so a few methods of its
loop are shadowed on the instance. They run outside any compiled region. Only the decoder's pre-hook can be
inside one, and it depends on nothing but its arguments.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from uqkernels.errors import InputError
from uqkernels.hf.backend import TAP
from uqkernels.hf.models.anatomy import Anatomy

# A method of the generation loop, and the observer's method that stands in for it: `(original, *args, **kwargs)`.
_SHADOWED = {
    "_get_stopping_criteria": "on_start",
    "_get_candidate_generator": "on_assisted_decoding",
    "get_compiled_call": "on_compile",
    "prepare_inputs_for_generation": "on_inputs",
    "_update_model_kwargs_for_generation": "on_outputs",
}


@dataclass
class _Installation:
    undo: contextlib.ExitStack
    users: int = 0
    observers: dict[int, Any] = field(default_factory=dict)  # by thread


_LOCK = threading.Lock()
_INSTALLED: weakref.WeakKeyDictionary[nn.Module, _Installation] = weakref.WeakKeyDictionary()


def _enter_decoder(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    # A thread that is mid-call while the hook is added or removed calls it without `kwargs`.
    tap = None if kwargs is None else kwargs.get(TAP)
    return tap.enter_decoder(args, kwargs) if tap is not None and hasattr(tap, "enter_decoder") else None


def hook_decoder(decoder: nn.Module) -> Callable[[], None]:
    """Show the decoder's inputs to a tap's `enter_decoder`, which may replace them. Returns the undoing."""
    return decoder.register_forward_pre_hook(_enter_decoder, with_kwargs=True).remove


def is_hooked(decoder: nn.Module) -> bool:
    return _enter_decoder in list(decoder._forward_pre_hooks.values())


def _shadow(model: nn.Module, name: str, handler: str, installation: _Installation) -> None:
    original, own = getattr(model, name), name in vars(model)

    @functools.wraps(original)  # `generate` reads these methods' signatures
    def method(*args: Any, **kwargs: Any) -> Any:
        observer = installation.observers.get(threading.get_ident())
        if observer is None:
            return original(*args, **kwargs)
        return getattr(observer, handler)(original, *args, **kwargs)

    setattr(model, name, method)
    installation.undo.callback(lambda: setattr(model, name, original) if own else delattr(model, name))


@contextlib.contextmanager
def installed(anatomy: Anatomy) -> Iterator[_Installation]:
    """Threads that share a model share its hooks, and the last to leave removes them."""
    model = anatomy.model
    with _LOCK:
        installation = _INSTALLED.get(model)
        if installation is None:
            installation = _Installation(contextlib.ExitStack())
            with contextlib.ExitStack() as attempt:
                attempt.enter_context(installation.undo)
                for name, handler in _SHADOWED.items():
                    _shadow(model, name, handler, installation)
                if not is_hooked(anatomy.decoder):
                    installation.undo.callback(hook_decoder(anatomy.decoder))
                attempt.pop_all()
            _INSTALLED[model] = installation
        installation.users += 1
    try:
        yield installation
    finally:
        with _LOCK:
            installation.users -= 1
            if installation.users == 0:
                del _INSTALLED[model]
                installation.undo.close()


@contextlib.contextmanager
def observing(anatomy: Anatomy, observer: Any) -> Iterator[None]:
    """Route this thread's `generate` calls on the model through `observer`."""
    thread = threading.get_ident()
    with installed(anatomy) as installation:
        if thread in installation.observers:
            raise InputError("this thread is already observing this model: observations cannot be nested")
        try:
            installation.observers[thread] = observer
            yield
        finally:
            installation.observers.pop(thread, None)
