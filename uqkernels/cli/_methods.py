"""The options with which `run`, `bench` and `serve` choose methods and set them up."""

import argparse
from typing import Any

from uqkernels.cli import _common
from uqkernels.errors import InputError
from uqkernels.hf.models import defaults


def add_options(parser: argparse.ArgumentParser, purpose: str, repeatable: bool = True) -> None:
    """With `repeatable`, a second `--methods` adds to the first. Otherwise it replaces it."""
    group = parser.add_argument_group("other methods")
    group.add_argument(
        "--methods",
        nargs="+",
        action="extend" if repeatable else "store",
        default=[] if repeatable else None,
        metavar="NAME",
        help=f"{purpose}: names such as perplexity or svar, groups (single_pass, generating, masking, all), or your "
        "own as MODULE:CLASS; a wrong name prints the list",
    )
    group.add_argument(
        "--samples", type=_common.positive, metavar="K", help="answers to sample, for eigenscore and semantic_entropy"
    )
    group.add_argument(
        "--entailment-model",
        metavar="NAME",
        help=f"tells whether two samples mean the same (default: {defaults.ENTAILMENT_MODEL})",
    )
    group.add_argument(
        "--rephrasing-model",
        metavar="NAME",
        help=f"rewords the question for vl_uncertainty (default: {defaults.REPHRASING_MODEL})",
    )


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, as `baselines.catalogue.select` takes them."""
    if args.samples == 1:
        raise InputError("--samples must be 2 or more")
    given = {name: getattr(args, name) for name in ("samples", "entailment_model", "rephrasing_model")}
    return {name: value for name, value in given.items() if value is not None}
