"""`uqkernels match`: image-caption matching accuracy."""

import argparse
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from uqkernels.cli import _captioning
from uqkernels.cli._common import print_json, progress, status
from uqkernels.cli._terminal import console, printable
from uqkernels.evaluation.captions import matching
from uqkernels.evaluation.datasets.matching_data import read_cases
from uqkernels.tlc.config import REDUCTIONS


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("match", help="measure how often a true image-caption pair outscores a false one")
    parser.add_argument(
        "pairs", type=Path, metavar="PAIRS",
        help="a file with image, caption and negative_caption; Winoground's examples.jsonl; or svo_probes.csv",
    )  # fmt: skip
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="where the images are, if not beside PAIRS")
    _captioning.add_confidence_options(parser)
    parser.add_argument(
        "--caption-reduce",
        choices=REDUCTIONS,
        default="mean",
        help="how to combine a caption's tokens (default: %(default)s)",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--check", action="store_true", help="in place of TLC, ask the model whether the image shows each caption"
    )
    instead.add_argument("--itm", action="store_true", help="in place of TLC, use --model's image-text matching head")
    parser.add_argument("--blank", action="store_true", help="show a grey image, to measure the language prior")
    _captioning.add_captioner_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    data = read_cases(args.pairs, args.images)
    if args.itm:
        unused = ("confidence", "estimator", "reduce", "prompt", "features", "resolution", "system", "template_args")
        _captioning.refuse_options(args, (*unused, "quantize"), "--itm")
        with status(f"Loading {args.model}"):
            from uqkernels.hf.models.captioner import MatchingHead

            head = MatchingHead.load(args.model, device=args.device, dtype=args.dtype, revision=args.revision)
        scores = matching.score_pairs(data.cases, matching.head_scorer(head), args.blank, progress)
    elif args.check:
        _captioning.refuse_options(args, ("confidence", "estimator", "reduce", "prompt"), "--check")
        with _captioning.open_captioner(args) as captioner:
            scores = matching.score_pairs(data.cases, matching.check_scorer(captioner), args.blank, progress)
    else:
        config = _captioning.read_config(args, caption_reduce=args.caption_reduce)
        with _captioning.open_captioner(args, config.estimator) as captioner:
            scores = matching.score_pairs(data.cases, matching.tlc_scorer(captioner, config), args.blank, progress)
    report = matching.accuracy(data.cases, scores)

    if args.json:
        print_json({"format": data.format, **report, "skipped": data.skipped})
        return
    measures = list(data.cases[0].measures)
    headers = ["Cases", *(f"{name.capitalize()} %" for name in measures)]
    table = Table("Kind", *(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
    for kind, row in [*report["kinds"].items(), ("all", report)]:
        table.add_row(printable(kind), str(row["cases"]), *(f"{row[name]:.1f}" for name in measures))
    console().print(table)
    for reason, count in data.skipped.items():
        print(f"Skipped, {reason}: {count}")
