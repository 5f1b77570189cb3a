"""VAUQ's settings as options."""

import argparse
import re

from uqkernels.scoring.config import VAUQConfig


def layer_range(text: str) -> range:
    """An argparse type: "10:25" becomes `range(10, 25)`."""
    found = re.fullmatch(r"\s*(\d+)\s*[-:, ]\s*(\d+)\s*", text)
    if found is None or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not START:STOP with START below STOP, such as 10:25")
    return range(int(found[1]), int(found[2]))


def add_vauq_options(parser: argparse.ArgumentParser, replay: bool = True) -> None:
    group = parser.add_argument_group("VAUQ (default: the model's preset)")
    group.add_argument(
        "--layers",
        type=layer_range,
        metavar="START:STOP",
        help="the layers whose attention picks the image tokens to hide",
    )
    group.add_argument("--mask-ratio", type=float, metavar="R", help="the share of image tokens to hide, 0 to 1")
    group.add_argument("--alpha", type=float, metavar="A", help="the weight of the image information in the score")
    parser.set_defaults(replay=None)
    if replay:
        group.add_argument(
            "--replay",
            choices=("exact", "cached"),
            help="exact (default) follows the definition; cached is a faster approximation",
        )


def vauq_config(args: argparse.Namespace) -> VAUQConfig:
    return VAUQConfig(args.layers, args.mask_ratio, args.alpha, args.replay or "exact")
