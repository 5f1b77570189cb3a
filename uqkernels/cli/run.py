"""`uqkernels run`: score a data set."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.progress

from uqkernels.cli import _calibration, _captioning, _common, _engine, _methods, _outputs, _ray, _terminal, _vauq
from uqkernels.cli._answer_report import add_second_look_option
from uqkernels.cli._terminal import complain, say
from uqkernels.errors import InputError
from uqkernels.evaluation._extra import require
from uqkernels.evaluation.datasets import labels, layouts
from uqkernels.evaluation.datasets.data import COLUMNS, DataSet, Survey
from uqkernels.evaluation.datasets.judge import KEY_VARIABLE, Judge
from uqkernels.evaluation.datasets.quantities import DATE_ORDERS
from uqkernels.evaluation.run import results
from uqkernels.evaluation.run.runner import Run, Summary, stored_methods
from uqkernels.files import require_file
from uqkernels.hf.models.defaults import ANSWER_TOKENS, SHORT_ANSWER_TOKENS
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.config import DATASETS, VAUQConfig, check_depth, preset
from uqkernels.scoring.fields.shape import answer_tokens, document_resolution

if TYPE_CHECKING:
    from uqkernels.evaluation.datasets.truth import Truth
    from uqkernels.evaluation.run import ray_data
    from uqkernels.evaluation.run.scorer import Options, Scorer

_VLLM_BATCH = 128


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("run", help="answer and score a data set; run it again to resume or add methods")
    parser.add_argument(
        "data", metavar="DATA", help="JSON Lines, JSON, CSV, Excel, Parquet, or a Hugging Face data set"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the results: one JSON line for each item"
    )
    _outputs.add_overwrite_option(parser, "start --out afresh, whatever it holds")
    parser.add_argument(
        "--batch-size",
        type=_common.positive,
        default=_common.Default(8),
        metavar="N",
        help=f"items scored together (default: 8, or {_VLLM_BATCH} with --engine vllm)",
    )
    parser.add_argument(
        "--features", type=Path, metavar="FOLDER", help="keep the vision tower's output here, for later runs"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed for the methods that sample (default: 0)")
    _common.add_json_option(parser)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    group = parser.add_argument_group("data")
    group.add_argument(
        "--layout",
        choices=list(layouts.LAYOUTS),
        help="a published data set's columns (default: recognised from the columns)",
    )
    group.add_argument(
        "--column",
        type=_common.renaming(COLUMNS),
        metavar="OURS=THEIRS",
        help="use a column that has another name, such as image=photo",
        **several,
    )
    group.add_argument("--images", type=Path, metavar="FOLDER", help="where image paths start (default: DATA's folder)")
    _common.add_pages_option(group)
    group.add_argument(
        "--box-format",
        choices=("xywh", "xyxy"),
        default="xywh",
        help="how boxes are written, in pixels (default: xywh)",
    )
    group.add_argument(
        "--subset", metavar="NAME", help="a Hugging Face data set's configuration, or a workbook's sheet"
    )
    group.add_argument("--split", metavar="NAME", help="its split (default: the only one, or test)")
    group.add_argument("--limit", type=_common.positive, metavar="N", help="only the first N items")

    group = parser.add_argument_group("answers and labels")
    group.add_argument("--instruction", metavar="TEXT", help="a line to put after each question that has no choices")
    group.add_argument(
        "--max-new-tokens",
        type=_common.positive,
        metavar="N",
        help="an answer's longest length (default: 128, or 1024 with --claims, or room for the fields)",
    )
    group.add_argument(
        "--match",
        choices=labels.MATCHES,
        help="how to compare an answer with the true one (default: exact, ignoring case and punctuation)",
    )
    group.add_argument(
        "--judge",
        metavar="URL",
        help=f"let a language model at this OpenAI-compatible address label the answers (key: ${KEY_VARIABLE})",
    )
    group.add_argument("--judge-model", metavar="NAME", help="the model to ask there")

    group = parser.add_argument_group("claims and fields (a `fields` column asks for those fields in JSON)")
    group.add_argument("--claims", action="store_true", help="find each answer's claims, and give each a doubt")
    add_second_look_option(group)
    group.add_argument(
        "--truth",
        type=Path,
        metavar="FILE",
        help="label the objects that are claimed, as `chair` does: COCO instances or captions, or a JSON map from an "
        "image to its objects; implies --claims",
        action="append",
        default=[],
    )
    _captioning.add_concepts_option(group, "--synonyms", "--concepts")
    group.add_argument(
        "--date-order",
        choices=DATE_ORDERS,
        help="how to read a date such as 09/01/19 (default: a label that depends on it is null)",
    )

    group = parser.add_argument_group("VAUQ (every combination is recorded for `fit`, and the first gives the score)")
    group.add_argument(
        "--layers",
        type=_vauq.layer_range,
        metavar="START:STOP",
        help="the layers whose attention picks the image tokens to hide",
        **several,
    )
    group.add_argument(
        "--mask-ratio", type=float, metavar="R", help="the share of image tokens to hide, 0 to 1", **several
    )
    group.add_argument(
        "--replay",
        choices=("exact", "cached"),
        help="exact (default) follows the definition; cached is a faster approximation",
        **several,
    )
    group.add_argument("--alpha", type=float, metavar="A", help="the weight of the image information in the score")
    group.add_argument("--preset", choices=DATASETS, help="default to the paper's settings for this data set")
    _calibration.add_option(group)

    _methods.add_options(parser, "score each answer with these too")
    _common.add_ray_options(parser, "--workers")
    _common.add_model_options(parser)
    _calibration.leave_model_open(parser)
    _engine.add_option(parser)
    parser.set_defaults(run=run, most_fields=0, stored_methods={}, stored_limit=None)


def _truth(args: argparse.Namespace) -> Truth | None:
    if not args.truth:
        if args.concepts is not None:
            raise InputError("--synonyms goes with --truth")
        return None
    from uqkernels.evaluation.datasets.truth import Truth

    return Truth(args.truth, _captioning.read_concepts(args), args.concepts)


def _options(args: argparse.Namespace, calibration: Calibration | None) -> Options:
    from uqkernels.evaluation.run.scorer import Options

    if (args.judge is None) != (args.judge_model is None):
        raise InputError("--judge and --judge-model go together")
    for ratio in args.mask_ratio or [None]:
        VAUQConfig(mask_ratio=ratio, alpha=args.alpha)
    layers, ratios, alpha = args.layers, args.mask_ratio, args.alpha
    if args.preset or layers:
        config = _common.load_config(args)
        for one in layers:
            check_depth(one, config.get_text_config(decoder=True).num_hidden_layers)
    if args.preset:
        paper = preset(config, args.preset)
        layers, ratios = layers or [paper.layers], ratios or [paper.mask_ratio]
        alpha = paper.alpha if alpha is None else alpha
    if calibration is not None:
        for name, values in {"layers": layers, "mask_ratio": ratios, "alpha": [alpha], "replay": args.replay}.items():
            for value in values:
                calibration.adopt(name, value)
    default = max(SHORT_ANSWER_TOKENS, answer_tokens(args.most_fields))
    if (args.claims or args.truth) and not args.most_fields:  # room for a whole description
        default = args.stored_limit if args.stored_limit == default else ANSWER_TOKENS
    limit = args.max_new_tokens or (calibration and calibration.settings.get("max_new_tokens")) or default
    judge = args.judge and Judge(args.judge, args.judge_model)
    return Options(
        layers, ratios, args.replay, alpha, args.instruction, limit, args.match, judge, args.seed, args.revision,
        args.claims, _truth(args), args.date_order, args.second_look,
    )  # fmt: skip


def build_scorer(args: argparse.Namespace) -> Scorer:
    """Load the model and the methods. `args` is plain data, so each Ray worker can build the same scorer from it."""
    from uqkernels.baselines import catalogue
    from uqkernels.evaluation.run.scorer import Scorer
    from uqkernels.hf.models.features import FeatureStore

    calibration = _calibration.adopt(args)
    options = _options(args, calibration)
    methods = catalogue.select(args.methods, _methods.options(args), stored=args.stored_methods)
    if (args.claims or args.truth or args.most_fields) and any(method.name == "doubt" for method in methods):
        raise InputError("a method has the name of a built-in score, doubt")
    features = FeatureStore(args.features, max_bytes=32 << 20)
    loaded = _common.load_model(args)
    if args.most_fields and args.resolution is None and calibration is None:
        loaded = replace(loaded, resolution=document_resolution(loaded.processor))
    return Scorer(loaded, options, methods, calibration, features)


def _vllm_scorer(args: argparse.Namespace) -> Scorer:
    _engine.quiet_vllm()
    from uqkernels.evaluation.run.scorer import Scorer
    from uqkernels.vllm import launch, methods
    from uqkernels.vllm.data_sets import VllmAnswers

    calibration = _calibration.adopt(args)
    options = replace(_options(args, calibration), replays=["cached"])
    names, others = methods.split(args.methods)
    if others:
        complain(f"warning: {', '.join(others)} will not be computed: {methods.WHY_NOT}")
    if args.most_fields and args.resolution is None and calibration is None:
        args.resolution = document_resolution(launch.load_processor(args.model, args.revision))
    settings = _engine.settings(
        args, VAUQConfig(alpha=options.alpha, replay="cached"), methods=names, method_options=_methods.options(args),
        stored_methods=args.stored_methods, grid_layers=[(own.start, own.stop) for own in options.layers],
        grid_ratios=options.mask_ratios,
    )  # fmt: skip
    engine = VllmAnswers(_engine.start_llm(args, settings))
    own = engine.checkpoint
    return Scorer(own.loaded, options, methods.select(own.settings), own.calibration, engine=engine)


@contextlib.contextmanager
def _scoring(args: argparse.Namespace) -> Iterator[ray_data.Scoring]:
    if not args.ray:
        scorer = _vllm_scorer(args) if args.engine == "vllm" else build_scorer(args)
        yield lambda jobs: (scorer(*job) for job in jobs), scorer.settings, scorer.method_settings
        return
    from uqkernels.evaluation.run import ray_data

    with _ray.connected(args.ray) as ray:
        resources = _ray.resources(ray, args.copies, args.device)
        yield ray_data.spread(functools.partial(build_scorer, args), args.copies, resources)


def _stored_limit(out: Path) -> int | None:
    """The limit on tokens with which `out` was begun. An earlier default still holds for its own file."""
    rows = results.RESUMABLE.scan(out) if out.is_file() else ()
    return next((row["settings"].get("max_new_tokens") for row, _ in rows), None)


def _show(summary: Summary, out: Path) -> None:
    right = f"{summary.correct} of {summary.labelled} labelled answers are right" if summary.labelled else "no labels"
    say(f"{summary.items} items in {out}: {right}.")
    if summary.fields:
        say(f"{summary.correct_fields} of {summary.fields} labelled fields are right.")
    if summary.missing_fields:
        say(f"{summary.missing_fields} fields are missing from their answers (see --max-new-tokens).")
    if summary.ambiguous_dates:
        say(
            f"{summary.ambiguous_dates} dates have no label, since it depends on whether the day or the month comes "
            "first. --date-order says which."
        )
    if summary.dropped_boxes:
        say(f"{summary.dropped_boxes} boxes were dropped, since they are empty or lie outside their images.")
    if summary.relabelled:
        say(f"{summary.relabelled} earlier rows took their new labels or columns from the data.")
    if summary.failed:
        say(f"{summary.failed} failed, and the next run tries them again. The first was {summary.first_failure}")


def _warn_of_labels(args: argparse.Namespace, data: Survey) -> None:
    """Say so before the model is loaded, if hours of scoring would end with labels that are of no use."""
    if data.given and not data.labelled and not args.truth and "answer" not in dict(args.column):
        complain(
            "warning: the 'answer' column is scored in place of the model's answer, and nothing labels it. "
            "If it holds the true answers, pass --column answers=answer"
        )
    if 4 * data.for_a_judge > data.labelled and args.judge is None and args.match is None:
        complain(
            "warning: these references need a judge. Matching their text will label most right answers as wrong: "
            "pass --judge URL --judge-model NAME"
        )


def run(args: argparse.Namespace) -> None:
    if args.engine == "vllm":
        _engine.check_vllm(args, ("ray", "features", "second_look"))
        args.batch_size = _VLLM_BATCH if isinstance(args.batch_size, _common.Default) else args.batch_size
    if args.calibration is not None:
        require_file(args.calibration, "calibration")
    corners = args.box_format == "xyxy"
    data = DataSet(
        args.data, args.layout, dict(args.column), args.images, corners, args.subset, args.split, args.limit, args.pages
    )
    survey = data.survey()
    for module in ("babel", "rapidfuzz") if survey.labelled else ():  # now, and not after the model has answered
        require(module)
    args.most_fields = survey.most_fields
    args.claims = args.claims or (args.second_look and not args.most_fields)
    if args.out.is_dir() or (args.out.exists() and Path(args.data).exists() and args.out.samefile(args.data)):
        raise InputError(f"--out must name a file for the results, and {args.out} is a folder or the data itself")
    _outputs.refuse_inputs(args.out, "--out", [args.calibration, args.concepts, *args.truth])
    args.stored_methods = {} if args.overwrite else stored_methods(args.out)
    args.stored_limit = None if args.overwrite else _stored_limit(args.out)
    _warn_of_labels(args, survey)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    with (
        _scoring(args) as scoring,
        rich.progress.Progress(*columns, console=_terminal.console(stderr=True)) as bar,
    ):
        task = bar.add_task("Scoring", total=survey.items)
        summary = Run(
            args.out,
            data,
            *scoring,
            args.batch_size,
            lambda done: bar.update(task, completed=done),
            args.overwrite,
        ).finish()
    if summary.failed == summary.items:
        raise InputError(f"every item failed; {summary.first_failure}")
    if args.json:
        _common.print_json({"out": str(args.out), **vars(summary)})
    else:
        _show(summary, args.out)
