"""`uqkernels eval`: compare the methods in results files."""

import argparse
from pathlib import Path
from typing import Any

from uqkernels.cli import _common, _outputs, _results
from uqkernels.cli._terminal import say
from uqkernels.evaluation._extra import require
from uqkernels.files.writing import write_file


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("eval", help="show how well each method in the results of `run` finds wrong answers")
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="one or more files from `uqkernels run`"
    )
    parser.add_argument(
        "--by", metavar="COLUMN", help="repeat the table for each value of this column, such as kind, field or file"
    )
    _results.add_unit_option(parser)
    parser.add_argument("--score", metavar="NAME", help="the score to show cut-offs for (default: risk, doubt or vauq)")
    parser.add_argument(
        "--max-error",
        type=_results.share,
        default=0.1,
        metavar="SHARE",
        help="suggest a cut-off at which at most this share of what is kept is wrong (default: 0.1)",
    )
    parser.add_argument("--report", "--out", type=Path, metavar="FILE", help="write an HTML page, with the curves")
    parser.add_argument(
        "--images",
        metavar="PLACE",
        help="for --report: the folder that the photos have moved to, or the data set that embeds them",
    )
    _outputs.add_overwrite_option(parser)
    _common.add_json_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.report is not None:
        _results.check_output(args, args.report, "the report", b"<title>Uncertainty report</title>")
    _results.check_inputs(args.results)
    require("sklearn")
    from uqkernels.evaluation.analysis import compare, cut_offs, labelled, report

    with _common.status("Comparing"):
        data = labelled.read_labelled(args.results, free=["instruction"], unit=args.unit, compare_methods=True)
        figures = compare.compare(data, args.by, args.report is not None, args.score, args.max_error)
        mistakes = [] if args.report is None else report.mistakes_with_photos(data, args.images)
        if args.report is not None:
            write_file(args.report, report.render(data, figures, mistakes))
    if args.json:
        for method in figures["methods"].values():
            method.pop("curves", None)
        _common.print_json(figures)
        return
    parts = {"All": figures} | {f"{args.by} = {value}": part for value, part in figures["parts"].items()}
    for title, part in parts.items():
        say(f"{title}: {compare.headline(part)}", style="bold")
        if "note" in part:
            say(f"No figures, with {part['note']}.", gap=True)
        else:
            _results.show_table(compare.headings(data.baseline), compare.table(part, data.baseline))
    if found := figures["cut_offs"]:
        _results.show_cut_offs(data.unit, found["score"], found["rows"])
        say(cut_offs.advice(found["suggested"], args.max_error), gap=True)
    if figures["methods"]:
        say(compare.legend(data.unit, data.baseline), style="dim")
    _results.say_left_out(figures["left_out"])
    if args.report is not None:
        count = sum(bool(row.get("heatmap")) for row in mistakes)
        say(f"Report: {args.report}" + (f". It holds copies of the photos of {count} wrong answers." if count else ""))
