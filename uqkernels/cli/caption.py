"""`uqkernels caption`: search for captions, and keep the first in which TLC doubts no object."""

import argparse
import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from uqkernels import tlc
from uqkernels.cli import _caption_reports as reports
from uqkernels.cli import _captioning, _outputs
from uqkernels.cli._common import Default, finite, positive, print_json, progress, status
from uqkernels.cli._terminal import console, say
from uqkernels.errors import InputError
from uqkernels.evaluation.captions import store
from uqkernels.files import lines
from uqkernels.files.images import measure_pages, read_pages
from uqkernels.hf.models.defaults import DESCRIPTION_INSTRUCTION
from uqkernels.tlc.config import DESCRIPTION_TOKENS, SOFTMAX_THRESHOLD, threshold_of

Record = dict[str, Any]
# The options that decide a caption. Each row of `--out` stores those that are not None, and a resumed run must match
# them. So a new option needs a default of None, or earlier files would stop resuming.
_SETTINGS = (
    "confidence", "estimator", "reduce", "concepts", "beams", "length_penalty", "max_new_tokens", "threshold",
    "abstain", "itm", "prompt", "model", "revision", "dtype", "resolution", "system", "sentences", "drafts",
    "no_noun_filter", "template_args", "quantize",
)  # fmt: skip


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("caption", help="caption a photo, rejecting beams with doubtful objects")
    _captioning.add_search_options(parser, f", or {DESCRIPTION_TOKENS} with --sentences")
    parser.add_argument(
        "--sentences",
        action="store_true",
        default=None,
        help="write a long description, and redraft each sentence that names a doubtful object; "
        f"the defaults become --confidence doubt and --prompt {DESCRIPTION_INSTRUCTION!r}",
    )
    parser.add_argument(
        "--drafts",
        type=positive,
        help=f"with --sentences, the most drafts of one sentence (default: {tlc.TLCConfig.drafts})",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="the confidence that every object in a caption must reach; fit it with `uqkernels tlc threshold` "
        f"(default: {SOFTMAX_THRESHOLD} for softmax, which is only a starting point; for doubt, the point at which a "
        "claim becomes doubtful)",
    )
    parser.add_argument("--abstain", action="store_true", help="give no caption when no beam passes")
    parser.add_argument(
        "--itm", metavar="MODEL", help="in place of TLC, take the beam that this image-text matching model prefers"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="write a JSON line for each image, which `chair` reads; run it again to resume",
    )
    _outputs.add_overwrite_option(parser, "start --out afresh, whatever it holds")
    _captioning.add_captioner_options(parser)
    parser.set_defaults(run=run)


def _settle_mode(args: argparse.Namespace) -> None:
    """Fill in the defaults that depend on `--sentences`, and refuse the options that would have no effect."""
    if args.sentences:
        _captioning.refuse_options(args, ("estimator", "itm", "length_penalty"), "--sentences")
        args.confidence, args.prompt = args.confidence or "doubt", args.prompt or DESCRIPTION_INSTRUCTION
        if args.beams != tlc.TLCConfig.beams:
            raise InputError("--beams does not apply to --sentences: use --drafts")
    elif args.drafts:
        raise InputError("--drafts needs --sentences")
    longer = args.sentences and isinstance(args.max_new_tokens, Default)
    args.max_new_tokens = DESCRIPTION_TOKENS if longer else int(args.max_new_tokens)
    if args.confidence == "doubt":
        unused = ("concepts", "no_noun_filter", "itm")
        _captioning.refuse_options(args, unused, "--confidence doubt, which tests every object")


def run(args: argparse.Namespace) -> None:
    images = _captioning.list_images(args.images)
    if len(images) > 1 and args.out is None:
        raise InputError(f"{len(images)} images need --out FILE")
    if args.itm and (args.estimator or args.abstain or args.threshold is not None):
        raise InputError("--itm chooses the beam itself, without --estimator, --threshold or --abstain")
    _settle_mode(args)
    config = _captioning.read_config(
        args, threshold=args.threshold, abstain=args.abstain, drafts=args.drafts or tlc.TLCConfig.drafts
    )
    threshold_of(config)
    if len(images) == 1:
        measure_pages(images[0], pages=args.pages)  # before the weights are loaded
    if args.out is None:
        _show(args, config, images[0])
    else:
        _store(args, config, list({store.place(path): path for path in images}.values()))


def _pages(args: argparse.Namespace, path: Path, done: Collection[int] = ()) -> list[tuple[Record, Image.Image]]:
    """The chosen pages that are not `done`, each with the start of its record. A lone first page has no number."""
    numbers = list(measure_pages(path, pages=args.pages))
    wanted = [number for number in numbers if number not in done]
    images = read_pages(path, pages=[range(number, number + 1) for number in wanted]) if wanted else []
    heads = ({"image": str(path), **({} if numbers == [1] else {"page": number})} for number in wanted)
    return list(zip(heads, images, strict=True))


def _show(args: argparse.Namespace, config: tlc.TLCConfig, path: Path) -> None:
    pages = _pages(args, path)
    with _describing(args, config) as describe, status("Searching"):
        records = [head | describe(image) for head, image in pages]
    if args.json:
        print_json(records[0] if len(records) == 1 else {"image": str(path), "pages": records})
        return
    for index, record in enumerate(records):
        if "page" in record:
            console().print("\n" * bool(index) + f"Page {record['page']}", style="underline")
        (reports.show_description if args.sentences else reports.show)(record)


def _store(args: argparse.Namespace, config: tlc.TLCConfig, images: list[Path]) -> None:
    _outputs.refuse_inputs(args.out, "--out", [*images, args.estimator, args.concepts])
    settings = {name: str(value) for name in _SETTINGS if (value := getattr(args, name)) is not None}
    file, added, errors = store.CaptionFile(args.out, settings), 0, []
    if not args.overwrite:
        file.read()  # so that no lock file is left beside a file that is not ours
    with lines.locked(args.out):
        if not args.overwrite:
            file.read()
        done = file.pages_done(images)
        with _describing(args, config) as describe:
            file.drop_outdated(images)
            for path in progress(images, "Captioning"):
                try:
                    pages = _pages(args, path, done[path])
                except InputError as error:
                    errors.append(str(error))
                    file.add(path, {"image": str(path), "error": str(error)})
                    continue
                added += sum(file.add(path, finite(head | describe(image))) for head, image in pages)
    if len(errors) == len(images):
        raise InputError(f"every image failed; {errors[0]}")
    if args.json:
        print_json({"out": str(args.out), "added": added, "failed": len(errors)})
        return
    say(f"Added {added} captions to {args.out}, which held {len(file.captions)}")
    if errors:
        say(f"{len(errors)} failed, and the next run tries them again. The first was: {errors[0]}")


@contextlib.contextmanager
def _describing(args: argparse.Namespace, config: tlc.TLCConfig) -> Iterator[Callable[[Image.Image], Record]]:
    """Load the models, and yield a function from an image to its record."""
    from uqkernels.hf.models.captioner import MatchingHead

    head = args.itm and MatchingHead.load(args.itm, device=args.device, dtype=args.dtype)
    with _captioning.open_captioner(args, config.estimator) as captioner:

        def describe(image: Image.Image) -> Record:
            given = (captioner.model, captioner.inputs([image]), config)
            options = {"tokenizer": captioner.processor, "max_new_tokens": args.max_new_tokens}
            if args.sentences:
                return reports.description_record(*tlc.describe(*given, **options))
            (result,) = tlc.caption(*given, **options)
            if not head:
                return reports.record(result, result.rejected)
            scores = head.score(image, [beam.text or "" for beam in result.beams])
            best = scores.index(max(scores))
            chosen = replace(result, caption=result.beams[best], index=best, accepted=True)
            return {**reports.record(chosen, []), "threshold": None, "itm": scores[best]}

        yield describe
