"""The `--calibration` option. Its file also supplies the model and the settings that the user did not give."""

import argparse
from typing import Any

from uqkernels.hf.models.defaults import DEFAULT_MODEL
from uqkernels.scoring.calibration import OPTIONAL_SETTINGS, Calibration


def add_option(parser: Any) -> None:
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="a file from `uqkernels fit`: add the probability that the answer is wrong, "
        "and take the model and settings from it",
    )


def leave_model_open(parser: argparse.ArgumentParser) -> None:
    """Make `--model` default to None, so that `adopt` can tell if it was given. Call after `add_model_options`."""
    parser.set_defaults(model=None)
    action = next(action for action in parser._actions if action.dest == "model")
    action.help = f"a hub name or a folder (default: the calibration's, or {DEFAULT_MODEL})"


def adopt(args: argparse.Namespace) -> Calibration | None:
    """Fill in the options that were not given, and refuse those that conflict.

    The model may be a copy under another name: its weights are checked once it is loaded.
    """
    if args.calibration is None:
        args.model = args.model or DEFAULT_MODEL
        return None
    calibration = Calibration.load(args.calibration)
    names = ("revision", "dtype", "resolution", "system", "instruction", *OPTIONAL_SETTINGS)
    args.model, options = calibration.adopt_model(args.model, {name: getattr(args, name, None) for name in names})
    vars(args).update(options)
    return calibration
