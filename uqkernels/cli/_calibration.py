"""The `--calibration` option, whose file supplies the model's options."""

import argparse
from typing import Any

from uqkernels.hf.models.defaults import DEFAULT_MODEL
from uqkernels.vauq.calibration import Calibration


def add_option(parser: Any) -> None:
    parser.add_argument("--calibration", metavar="FILE", help="from `uqkernels fit`: adds a risk, and sets the rest")


def leave_model_open(parser: argparse.ArgumentParser) -> None:
    """After `add_model_options`, so that `adopt` can tell a given model from the default."""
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
    args.model = args.model or calibration.settings["model"]
    if args.model == calibration.settings["model"]:
        args.revision = args.revision or calibration.settings["revision"]
    for name in ("dtype", "resolution", "system", "instruction"):
        setattr(args, name, calibration.adopt(name, getattr(args, name, None)))
    return calibration
