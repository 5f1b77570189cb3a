"""Describes the public interface of whichever `uqkernels` is imported, as plain data."""

import argparse
import dataclasses
import importlib
import inspect
from unittest import mock

import torch

from uqkernels.cli import main

MODULES = ("uqkernels", "uqkernels.ops", "uqkernels.tlc", "uqkernels.baselines", "uqkernels.vllm")


def _parameters(function):
    """Each parameter as "name", "name=default", "*args" or "**kwargs", with "*" before those that are keyword-only."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if not p.name.startswith("_")]
    last = next((i for i, p in enumerate(bare) if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)), len(bare))
    return [*map(str, bare[:last]), "*", *map(str, bare[last:])]


def _members(kind):
    """A class's public methods with their parameters, and its fields and properties with None."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("uqkernels")]
    members = dict.fromkeys(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else {}
    for name in (name for base in ours for name in vars(base)):
        value = getattr(kind, name, None)
        members[name] = _parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
    return {name: value for name, value in sorted(members.items()) if not name.startswith("_")}


def names():
    """Every name in the modules' `__all__`, and every member of those that are classes."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                found[path] = None
            elif inspect.isclass(value) and issubclass(value, Exception):
                found |= {path: None} | {f"{path} is a {base.__name__}": None for base in value.__mro__[1:-3]}
            else:
                found[path] = _parameters(value)
                members = _members(value) if inspect.isclass(value) else {}
                found |= {f"{path}.{member}": parameters for member, parameters in members.items()}
    return found


def operators():
    """The names in `torch.ops.uqkernels`."""
    return dict.fromkeys(sorted(x.name for x in torch._C._jit_get_all_schemas() if x.name.startswith("uqkernels::")))


def _options(parser, found):
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _options(command, found)
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"#{positionals}"]:
            found[f"{parser.prog} {flag}"] = {
                "values": action.nargs,
                "repeats": isinstance(action, argparse._AppendAction),
                "default": str(action.default),
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return found


def options():
    """Each command's options, as "uqkernels run --out", and its positional arguments, as "uqkernels run #1"."""
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=KeyboardInterrupt
    ) as call:
        main([])
    return _options(call.call_args.args[0], {})


def routes(model):
    """The routes of the application that `uqkernels serve` would run."""
    with mock.patch("uvicorn.Server") as server, mock.patch("signal.signal"):
        assert main(["serve", "--model", str(model), "--port", "0"]) == 0
    paths = server.call_args.args[0].app.openapi()["paths"]
    return sorted(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)
