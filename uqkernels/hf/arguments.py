"""Finding the arguments of an attention call that would change its result, and that the backend does not know.

A layer passes on all the keywords that the model was called with, so most unknown ones have nothing to do with
attention. One matters if the model's own code names it: its eager attention function, or the layer that makes
the call. Eager attention drops any other, so we can too.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch import nn

# Layers name these for flash attention, the cache or their outputs. None changes attention beyond what the mask says.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_attentions", "deterministic", "uqkernels_tap"}
# The bounds of packed sequences, which a mask repeats if there is one.
_PACKING = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_MATTERS: dict[tuple[type, str], bool] = {}


def _strings(constant: Any) -> Iterator[str]:
    """The strings in a function's code, which include the keywords of the calls that it makes."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | CodeType):
        for part in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(part)


def _is_named(layer: Any, name: str) -> bool:
    homes = [vars(sys.modules[kind.__module__]) for kind in layer.__mro__ if kind.__module__ in sys.modules]
    eager = [home["eager_attention_forward"] for home in homes if "eager_attention_forward" in home]
    if not eager:  # not laid out as transformers' models are, so there is no telling
        return True
    methods = [method for kind in layer.__mro__ if kind is not nn.Module for method in vars(kind).values()]
    functions = [inspect.unwrap(function) for function in (*eager, *methods) if inspect.isfunction(function)]
    in_code = any(name in _strings(getattr(function, "__code__", None)) for function in functions)
    return in_code or any(name in inspect.signature(function).parameters for function in eager)


@torch.compiler.assume_constant_result
def _matters(layer: type, name: str) -> bool:
    if (layer, name) not in _MATTERS:
        _MATTERS[layer, name] = _is_named(layer, name)
    return _MATTERS[layer, name]


@torch.compiler.assume_constant_result
def _masks_its_choice(layer: Any) -> bool:
    """Qwen4 passes the keys that its indexer chose, and also writes that choice into the mask."""
    return "build_attention_mask_from_topk" in inspect.unwrap(layer.forward).__code__.co_names


def unknown_argument(module: nn.Module, arguments: Mapping[str, Any], mask: Any) -> str | None:
    """The first of `arguments` that may change this layer's attention, or None."""
    for name, value in arguments.items():
        harmless = value is None or name in _HARMLESS or (mask is not None and name in _PACKING)
        if name == "indices" and isinstance(mask, torch.Tensor):
            harmless = harmless or _masks_its_choice(type(module))
        if not harmless and _matters(type(module), name):
            return name
    return None
