"""Telling whether a user's hooks or wrappers change what a model computes.

A side pass goes through them as generation did, but with other shapes. One that acts on the last row alone, or only
on decode steps, then does something else. So the scores of an altered model are checked: see `Trace.replay`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from uqkernels.hf import patching
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.placement import only_moves_tensors


class Equivalent:
    """The base of a `forward` of ours that computes what the module's own does, and so is no alteration."""


def uncompiled(function: Any) -> Any:
    while hasattr(function, "_torchdynamo_orig_callable"):
        function = function._torchdynamo_orig_callable
    return function


def _foreign(function: Any) -> bool:
    """Told by its globals, which `functools.wraps` does not copy. transformers wraps its layers with `kernels`."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(("transformers.", "torch.", "kernels.", "uqkernels."))


def _wrapped(module: nn.Module) -> bool:
    own = uncompiled(patching.instance_method(module, "forward"))
    return not isinstance(own, Equivalent | None) and getattr(own, "__func__", None) is not type(module).forward


def class_patched(module: nn.Module) -> bool:
    return _foreign(inspect.unwrap(type(module).forward, stop=_foreign))


def _dispatched(module: nn.Module) -> bool:
    """Whether the only wrapper is accelerate's, which moves tensors between devices and changes no value."""
    own = patching.instance_method(module, "forward")
    inner = getattr(vars(module).get("_old_forward"), "__func__", None)
    is_theirs = getattr(getattr(own, "func", None), "__module__", "") == "accelerate.hooks"
    return is_theirs and only_moves_tensors(module) and inner is type(module).forward


def _hooked(module: nn.Module) -> bool:
    return any(map(_foreign, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())))


def global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_stock(*modules: nn.Module) -> bool:
    """Whether calling each of these runs its library's own code and nothing else."""
    return not global_hooks() and not any(_hooked(one) or _wrapped(one) or class_patched(one) for one in modules)


def _copies(value: Any) -> list[Tensor]:
    return [x.clone() for x in tree_leaves(value) if isinstance(x, Tensor)]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.device == b.device and a.equal(b) for a, b in zip(first, second, strict=True)
    )


class Alterations:
    """`found` becomes true once the model is known to be altered.

    A wrapper counts at once, since we cannot see inside it. A hook counts when it changes a tensor in a `watching`
    block, so that one which only logs costs no further rows.
    """

    def __init__(self, anatomy: Anatomy) -> None:
        model = anatomy.model
        modules = {model, model.base_model, model.get_output_embeddings(), *anatomy.decoder.modules()} - {None}
        self._hooked, self._wrapped = list(filter(_hooked, modules)), list(filter(_wrapped, modules))
        self.found = global_hooks() or class_patched(model) or not all(map(_dispatched, self._wrapped))

    @property
    def possible(self) -> bool:
        """Whether the user has put any code of their own in the model, whatever it does."""
        return self.found or bool(self._hooked or self._wrapped)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        methods = []
        for module in self._hooked:
            inside: list[list[Tensor]] = []  # what `forward` got and gave, between the hooks
            methods += [
                (module, "_call_impl", functools.partial(self._around_hooks, inside)),
                (module, "forward", functools.partial(self._between_hooks, inside)),
            ]
        return patching.override_all(methods)

    def _around_hooks(self, inside: list[list[Tensor]], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.found:
            return call(*args, **kwargs)
        given, output = _copies((args, kwargs)), call(*args, **kwargs)
        self.found = self.found or not all(map(_same, inside, (given, _copies(output))))
        inside.clear()
        return output

    def _between_hooks(self, inside: list[list[Tensor]], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.found:
            return forward(*args, **kwargs)
        given, output = _copies((args, kwargs)), forward(*args, **kwargs)
        inside[:] = given, _copies(output)
        return output
