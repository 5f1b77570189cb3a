"""The `uqkernels` command.

Each subcommand is a module with `register(subparsers)`, which adds its options, and `run(args)`.

Every such module is imported at each start, so its top-level imports must be quick. torch, transformers,
scikit-learn and whatever imports them are imported inside functions, after the arguments and files have been
checked. That keeps `--help`, and the message for a mistyped path, under a second. `tests/cli/test_start.py` checks it.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from uqkernels import __version__
from uqkernels.cli._common import quiet_libraries
from uqkernels.cli._terminal import complain, plain_warnings
from uqkernels.errors import InputError, UQKernelsError

_COMMANDS = ("ask", "check", "run", "eval", "fit", "doctor", "caption", "tlc", "match", "chair", "bench", "serve")


class _Parser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, as every other error is reported."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer is not lost to a pipe whose encoding lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="uqkernels", description="Score how far to trust a vision-language model's answers and captions."
    )
    parser.add_argument("--version", action="version", version=f"uqkernels {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"uqkernels.cli.{name}").register(subparsers)
    try:
        args, others = parser.parse_known_args(argv)
        if others and getattr(args, "engine", None) != "vllm":
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        args.engine_arguments = others
        quiet_libraries()
        with plain_warnings():
            return args.run(args) or 0
    except (UQKernelsError, OSError) as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
