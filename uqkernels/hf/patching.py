"""The one way in which this package changes a model: a method of one instance is overridden for a while.

    def handler(original, *args, **kwargs):
        return original(*args, **kwargs)

    with override(model, "forward", handler):
        ...

The rules are the same for every user:

- No class is changed.
- An override applies to the thread that made it, unless it asks for `all_threads`.
- Overrides of one method chain. The newest runs first, and its `original` is the one before it.
- Blocks may overlap and end in any order. When the last one ends, the instance is as it was.
- A copy or a pickle that is made inside a block has none of the overrides.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

Handler = Callable[..., Any]

_LOCK = threading.Lock()


class _Override(NamedTuple):
    handler: Handler
    thread: int | None  # None for all threads


class _StandIn:
    """Sits in an instance's `__dict__` in place of a method, for as long as that method has overrides."""

    def __init__(self, target: Any, name: str) -> None:
        self.__wrapped__ = getattr(target, name)  # `generate` reads signatures, and `inspect` follows this name
        self.replaced = vars(target).get(name)  # what the instance itself had, as opposed to its class
        self.overrides: tuple[_Override, ...] = ()  # replaced whole, so that a call needs no lock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        if not torch.compiler.is_compiling():  # a compiled graph would serve other threads too
            thread = threading.get_ident()
            for handler, owner in self.overrides:
                if owner is None or owner == thread:
                    method = functools.partial(handler, method)
        return method(*args, **kwargs)


class _CleanState:
    """The instance's `__getstate__`, which `copy` and `pickle` call. It leaves out the stand-ins and itself."""

    def __init__(self, target: Any) -> None:
        self.target, self.users = target, 0

    def __call__(self) -> dict[str, Any]:
        kind: Any = type(self.target)
        state = dict(kind.__getstate__(self.target))
        for name, value in list(state.items()):
            if isinstance(value, _StandIn) and value.replaced is not None:
                state[name] = value.replaced
            elif isinstance(value, _StandIn | _CleanState):
                del state[name]
        return state


def _add(target: Any, name: str, new: _Override) -> _StandIn:
    attributes = vars(target)
    stand_in = attributes.get(name)
    if not isinstance(stand_in, _StandIn):
        stand_in = _StandIn(target, name)
    attributes.setdefault("__getstate__", _CleanState(target)).users += 1
    attributes[name] = stand_in
    stand_in.overrides += (new,)
    return stand_in


def _remove(target: Any, name: str, old: _Override, stand_in: _StandIn) -> None:
    attributes = vars(target)
    stand_in.overrides = tuple(other for other in stand_in.overrides if other is not old)
    # If someone has wrapped the stand-in meanwhile, their wrapper stays, and the stand-in only passes calls on.
    if not stand_in.overrides and attributes.get(name) is stand_in:
        if stand_in.replaced is None:
            del attributes[name]
        else:
            attributes[name] = stand_in.replaced
    attributes["__getstate__"].users -= 1
    if not attributes["__getstate__"].users:
        del attributes["__getstate__"]


@contextlib.contextmanager
def override_all(methods: Iterable[tuple[Any, str, Handler]], all_threads: bool = False) -> Iterator[None]:
    """`override` for many methods at once, each given as its instance, its name and its handler."""
    thread, added = None if all_threads else threading.get_ident(), []
    try:
        with _LOCK:
            for target, name, handler in methods:
                new = _Override(handler, thread)
                added.append((target, name, new, _add(target, name, new)))
        yield
    finally:
        with _LOCK:
            for entry in added:
                _remove(*entry)


def override(
    target: Any, name: str, handler: Handler, all_threads: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Within the block, `target.name(*args, **kwargs)` calls `handler(original, *args, **kwargs)`."""
    return override_all([(target, name, handler)], all_threads)


def instance_method(target: Any, name: str) -> Any:
    """What someone else has set on the instance in place of its class's method, or None."""
    found = vars(target).get(name)
    return found.replaced if isinstance(found, _StandIn) else found
