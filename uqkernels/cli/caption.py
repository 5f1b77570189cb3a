"""`uqkernels caption`: search for captions, and keep the first in which TLC doubts no object."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from uqkernels import tlc
from uqkernels.cli import _caption_reports as reports
from uqkernels.cli import _captioning
from uqkernels.cli._common import Default, finite, positive, print_json, progress, status
from uqkernels.errors import InputError
from uqkernels.files import lines
from uqkernels.hf.models.defaults import DESCRIPTION_INSTRUCTION
from uqkernels.images import read_image
from uqkernels.tlc.config import DESCRIPTION_TOKENS, SOFTMAX_THRESHOLD, threshold_of

# The options that decide a caption. Each row of `--out` stores those that are not None, and a resumed run must match
# them. So a new option needs a default of None, or earlier files would stop resuming.
_SETTINGS = (
    "confidence", "estimator", "reduce", "concepts", "beams", "length_penalty", "max_new_tokens", "threshold",
    "abstain", "itm", "prompt", "model", "revision", "dtype", "resolution", "system", "sentences", "drafts",
    "no_noun_filter", "template_args", "quantize",
)  # fmt: skip
_FORMAT = lines.LineFormat(
    "caption",
    first_key="image",
    recognises=lambda row: isinstance(row.get("image"), str) and isinstance(row.get("settings"), dict),
    version=1,
)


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
        read_image(images[0])  # before the weights are loaded
    if args.out is None:
        with _describing(args, config) as describe, status("Searching"):
            record = describe(images[0])
        (print_json if args.json else reports.show_description if args.sentences else reports.show)(record)
        return

    settings = {name: str(value) for name in _SETTINGS if (value := getattr(args, name)) is not None}
    _captioned(args.out, settings)  # so that no lock file is left beside a file that is not ours
    with lines.locked(args.out):
        done, end = _captioned(args.out, settings)
        todo = [path for path in dict.fromkeys(images) if str(path) not in done]
        with _describing(args, config) as describe, lines.appending(args.out, end) as write:
            for path in progress(todo, "Captioning"):
                write([finite(describe(path)) | {"settings": settings, "version": _FORMAT.version}])
    if args.json:
        print_json({"out": str(args.out), "added": len(todo)})
    else:
        print(f"Added {len(todo)} captions to {args.out}, which held {len(done)}")


@contextlib.contextmanager
def _describing(args: argparse.Namespace, config: tlc.TLCConfig) -> Iterator[Callable[[Path], dict[str, Any]]]:
    """Load the models, and yield a function from an image's path to its record."""
    from uqkernels.hf.models.captioner import MatchingHead

    head = args.itm and MatchingHead.load(args.itm, device=args.device, dtype=args.dtype)
    with _captioning.open_captioner(args, config.estimator) as captioner:

        def describe(path: Path) -> dict[str, Any]:
            image = read_image(path)
            given = (captioner.model, captioner.inputs([image]), config)
            options = {"tokenizer": captioner.processor, "max_new_tokens": args.max_new_tokens}
            if args.sentences:
                return {"image": str(path), **reports.description_record(*tlc.describe(*given, **options))}
            (result,) = tlc.caption(*given, **options)
            if not head:
                return {"image": str(path), **reports.record(result, result.rejected)}
            scores = head.score(image, [beam.text or "" for beam in result.beams])
            best = scores.index(max(scores))
            chosen = replace(result, caption=result.beams[best], index=best, accepted=True)
            return {"image": str(path), **reports.record(chosen, []), "threshold": None, "itm": scores[best]}

        yield describe


def _captioned(out: Path, settings: dict[str, str]) -> tuple[set[str], int]:
    """The images that `out` already has, and the offset at which their rows end. Refuses other settings."""
    done, end = set(), 0
    for row, end in _FORMAT.scan(out) if out.is_file() else ():  # noqa: B007
        stored = row["settings"]
        if changed := [name for name in sorted(stored | settings) if stored.get(name) != settings.get(name)]:
            option = changed[0].replace("_", "-").replace("-args", "-arg")
            raise InputError(f"{out} holds captions made with another --{option}: name another file")
        done.add(row["image"])
    return done, end
