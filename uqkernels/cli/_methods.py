"""The options with which `run`, `bench` and `serve` choose methods and set them up."""

import argparse
import contextlib
from typing import Any

from uqkernels.cli import _common
from uqkernels.errors import InputError
from uqkernels.hf.models import defaults

# From each option to the field of the methods that it sets.
_FIELDS = {
    **{name: name for name in ("samples", "entailment_model", "rephrasing_model")},
    **{f"sample_{name}": name for name in ("temperature", "top_k", "top_p", "repetition_penalty")},
    "cluster_by_option": "by_option",
    "relative_chain": "relative",
}


def _above_zero(text: str, most: float = 1000) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most {most:g}")


def _share(text: str) -> float:
    return _above_zero(text, most=1)


def _count(text: str) -> int:
    return 0 if text == "0" else _common.positive(text)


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
    for flag, kind, metavar, meaning in (
        ("samples", _common.positive, "K", "answers to sample (default: 10 for eigenscore, 5 for semantic_entropy)"),
        ("sample-temperature", _above_zero, "T", "(default: 0.5, or 1 for semantic_entropy)"),
        ("sample-top-k", _count, "K", "0 for no limit (default: 10 for eigenscore, 50 for vl_uncertainty, else 0)"),
        ("sample-top-p", _share, "P", "(default: 0.99 for eigenscore, else 1)"),
        ("sample-repetition-penalty", _above_zero, "R", "(default: the checkpoint's, as for the answer itself)"),
    ):
        group.add_argument(f"--{flag}", type=kind, metavar=metavar, help=meaning)
    group.add_argument(
        "--cluster-by-option",
        action=argparse.BooleanOptionalAction,
        help="group vl_uncertainty's multiple-choice answers by option, and not by entailment (default: yes)",
    )
    group.add_argument(
        "--relative-chain",
        action=argparse.BooleanOptionalAction,
        help="divide chain_of_embeddings' steps by the first-to-last distance and angle (default: yes)",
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
    given = {field: getattr(args, name) for name, field in _FIELDS.items()}
    return {name: value for name, value in given.items() if value is not None}
