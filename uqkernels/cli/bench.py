"""`uqkernels bench`: latency and memory beside the other methods."""

import argparse
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table

from uqkernels.cli import _common, _methods, _terminal, _vauq
from uqkernels.errors import InputError
from uqkernels.files import require_file
from uqkernels.files.images import drawn_shapes, read_pages
from uqkernels.hf.models import defaults

if TYPE_CHECKING:
    from uqkernels.evaluation.speed.requests import Requests

_SHAPES = {"llava-1.5-7b": "7b", "llava-1.5-13b": "13b", "llava-1.5-quarter": "quarter"}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="measure latency and memory beside the other methods")
    parser.add_argument("image", nargs="?", metavar="IMAGE", help="default: a drawing of two shapes")
    parser.add_argument(
        "question", nargs="?", default="What is in this image?", metavar="QUESTION", help="default: %(default)s"
    )
    parser.add_argument("--shape", choices=list(_SHAPES), help="use random weights at this shape, in place of --model")
    parser.add_argument(
        "--tokens", type=_common.positive, default=32, metavar="N", help="tokens in each answer (default: 32)"
    )
    parser.add_argument(
        "--rounds", type=_common.positive, default=5, metavar="N", help="timed rounds, after a warm-up (default: 5)"
    )
    _common.add_json_option(parser)
    _common.add_pages_option(parser, "its only one")
    _methods.add_options(parser, "time only these, of exact, cached, three_passes and the baselines", repeatable=False)
    _vauq.add_vauq_options(parser, replay=False)
    _common.add_model_options(parser)
    parser.set_defaults(run=run, entailment_model=defaults.ENTAILMENT_MODEL, rephrasing_model=defaults.REPHRASING_MODEL)


def _requests(args: argparse.Namespace) -> "Requests":
    from uqkernels.evaluation.speed.requests import Requests, random_requests
    from uqkernels.hf.fuse.api import fuse
    from uqkernels.hf.models import loading, random_llava

    if args.shape is None:
        image = drawn_shapes() if args.image is None else read_pages(args.image, pages=args.pages, max_pages=1)[0]
        return Requests(_common.load_model(args), image, args.question)
    if args.image is not None or args.model != defaults.DEFAULT_MODEL:
        raise InputError("--shape makes its own model and images: give it no --model and no IMAGE")
    device = loading.pick_device(args.device)
    dtype = loading.DTYPES[args.dtype or ("float32" if device.type == "cpu" else "bfloat16")]
    with _common.status("Making the model"):
        model = random_llava.llava(_SHAPES[args.shape], dtype, str(device))
        return random_requests(fuse(model) if args.fuse else model)


def _show(report: dict[str, Any]) -> None:
    table = Table("Method", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Total s", "p95", "Added s", "p95", "Helpers s", "Peak MiB"):
        table.add_column(title, justify="right")
    for name, found in report["methods"].items():
        times = [f"{found[kind][part]:.3f}" for kind in ("total", "added") for part in ("median", "p95")]
        helping = f"{found['helpers']['median']:.3f}" if "helpers" in found and not report["random_weights"] else ""
        peak = "" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 2**20:,.0f}"
        table.add_row(name, *([*times[:2], "", ""] if name == "plain" else times), helping, peak)
    console = _terminal.console()
    console.print(
        "{model} on {device} in {dtype}: {prompt_tokens} prompt tokens, {answer_tokens} answer tokens, "
        "medians of {rounds} rounds".format(**report)
    )
    console.print(table)
    console.print(
        "Added is the time beyond a plain answer, including the helper models' time. "
        "Peak is the memory beyond the weights."
    )
    if report["random_weights"]:
        console.print("Random weights give no text, so the rephrasing and entailment models were left out.")


def run(args: argparse.Namespace) -> None:
    if args.image is not None and args.shape is None:
        require_file(args.image, "image")
    from uqkernels.evaluation.speed import latency

    # Random weights give no text for the helper models to read.
    no_helpers = {} if args.shape is None else {"entailment_model": None, "rephrasing_model": None}
    config = _vauq.vauq_config(args)
    methods = latency.choose(args.methods or latency.METHODS, _methods.options(args) | no_helpers)
    requests = _requests(args)
    figures = latency.measure(
        requests, methods, config, args.tokens, args.rounds, lambda turns: _common.progress(turns, "Timing")
    )
    report = {"model": args.shape or args.model, "random_weights": args.shape is not None, **figures}
    if args.json:
        _common.print_json(report)
    else:
        _show(report)
