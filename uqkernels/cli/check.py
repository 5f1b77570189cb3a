"""`uqkernels check`: test a text that somebody else wrote against its photo, or a table of such texts."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.progress

from uqkernels.cli import _answer_report, _calibration, _common, _outputs, _terminal
from uqkernels.cli._results import show_table
from uqkernels.cli._terminal import say
from uqkernels.errors import InputError
from uqkernels.evaluation.checking import report, store
from uqkernels.evaluation.checking.texts import COLUMNS, Texts
from uqkernels.evaluation.datasets.items import Item
from uqkernels.files.images import COMMON_SUFFIXES, file_hash, read_pages
from uqkernels.scoring.answer import Answer

if TYPE_CHECKING:
    from uqkernels.scoring.foreign import Checker


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test somebody else's text against its photo, or a table of such texts",
        usage="%(prog)s PHOTO [PHOTO ...] TEXT [options]\n       %(prog)s TABLE --out FILE [options]",
    )
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="photos and then the text in quotes, or a table of images and texts"
    )
    _common.add_pages_option(parser)
    _answer_report.add_second_look_option(parser)
    _common.add_json_option(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the text's page, or the table's report")
    _outputs.add_overwrite_option(parser, "start --out afresh, and replace --html whatever it holds")
    table = parser.add_argument_group("a table (JSON Lines, JSON, COCO's captions, CSV, Excel or Parquet)")
    table.add_argument("--out", type=Path, metavar="FILE", help="one JSON line for each text; run again to resume")
    table.add_argument(
        "--column", type=_common.renaming(COLUMNS), nargs="+", action="extend", default=[], metavar="OURS=THEIRS",
        help="use a column that has another name, such as text=alt",
    )  # fmt: skip
    table.add_argument("--images", type=Path, metavar="FOLDER", help="where image paths start (default: beside TABLE)")
    table.add_argument(
        "--subset", metavar="NAME", help="a workbook's sheet, or a Hugging Face data set's configuration"
    )
    table.add_argument("--split", metavar="NAME", help="that data set's split")
    _calibration.add_option(parser)
    _common.add_model_options(parser)
    _calibration.leave_model_open(parser)
    parser.set_defaults(run=run)


def _checker(args: argparse.Namespace) -> Checker:
    calibration, loaded = _calibration.adopt(args), _common.load_model(args)
    from uqkernels.scoring.foreign import Checker

    return Checker(loaded, calibration, args.second_look)


def _one(args: argparse.Namespace) -> None:
    *paths, text = args.inputs
    if Path(text).suffix.lower() in COMMON_SUFFIXES and " " not in text:
        raise InputError(f"the text is missing: the last argument, {text}, names an image")
    if not paths:
        raise InputError("give a photo and then its text, or a table and --out FILE")
    if stray := [x for x in paths[1:] if not Path(x).suffix and not Path(x).exists()]:
        raise InputError(f"there is no image at {stray[0]}. If that word starts the text, put the text in quotes")
    if not text.strip():
        raise InputError("the text is empty")
    images = [page for path in paths for page in read_pages(path, pages=args.pages)]
    if args.html is not None:
        _outputs.check(args, args.html, "the page", _outputs.starts_with_mark(b'content="uqkernels"'), paths)
    checker, start = _checker(args), time.perf_counter()
    with _common.status("Checking"):
        loaded, (answer,) = checker.check(images, [text])
    if args.json:
        _common.print_json({**answer.to_json(), "seconds": {"scoring": time.perf_counter() - start}})
    else:
        _answer_report.show_claims(answer)
    if args.html is not None:
        from uqkernels.api.showing import view_of

        view_of(loaded, images, answer).save(args.html)


@contextlib.contextmanager
def _checking(args: argparse.Namespace) -> Iterator[store.Checker]:
    """Texts of one photo need not stand together in the table, so the vision tower's output is kept for a while."""
    from uqkernels.hf.models.features import FeatureStore

    checker = _checker(args)

    def check(items: Sequence[Item]) -> list[Answer]:
        return checker.check(items[0].read_images(), [item.answer or "" for item in items])[1]

    model = checker.loaded.model
    with FeatureStore().attach(model) if FeatureStore.supports(model) else contextlib.nullcontext():
        yield check


def _table(args: argparse.Namespace) -> None:
    if len(args.inputs) > 1:
        raise InputError("--out goes with one table. For a photo and its text, leave it out, or use --json")
    if args.out.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".html"):
        raise InputError(f"--out is written as JSON Lines, so give it a name that ends in .jsonl, unlike {args.out}")
    texts = Texts(args.inputs[0], dict(args.column), args.images, args.subset, args.split, args.pages)
    count, inputs = texts.count(), [*args.inputs, args.calibration]
    _outputs.refuse_inputs(args.out, "--out", inputs)
    if args.html is not None:
        if args.html.resolve() == args.out.resolve():
            raise InputError("--html and --out name the same file")
        _outputs.check(args, args.html, "the report", _outputs.starts_with_mark(report.TITLE.encode()), inputs)
    _calibration.adopt(args)
    settings = {name: x for name, x in _common.model_arguments(args).items() if name not in ("device", "fuse")}
    settings |= {"second_look": args.second_look, "calibration": args.calibration and file_hash(args.calibration)}
    if not args.overwrite:
        store.stored(args.out, settings)  # refused now, before the model is loaded
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    with _checking(args) as check, rich.progress.Progress(*columns, console=_terminal.console(stderr=True)) as bar:
        task = bar.add_task("Checking", total=count)
        rows = store.fill(args.out, texts, settings, check, args.overwrite, lambda done: bar.advance(task, done))
    found = report.summary(rows)
    if not found["texts"]:
        raise InputError(f"every text failed; {found['first_failure']}")
    if args.html is not None:
        report.write_page(args.html, rows, texts)
    if args.json:
        _common.print_json({"out": str(args.out), **found})
        return
    say(report.headline(found), gap=True)
    for heading, (names, cells) in report.tables(found).items():
        if cells:
            say(heading, "bold")
            show_table(names, cells)
    say(f"Verdicts: {args.out}" + (f"; report: {args.html}" if args.html else ""))


def run(args: argparse.Namespace) -> None:
    (_one if args.out is None else _table)(args)
