"""`uqkernels caption`: search for captions, and keep the first in which TLC doubts no object."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.table import Table

from uqkernels import tlc
from uqkernels.cli import _captioning
from uqkernels.cli._captioning import printable
from uqkernels.cli._common import console, finite, print_json, progress, status
from uqkernels.errors import InputError
from uqkernels.files import lines
from uqkernels.images import read_image
from uqkernels.tlc.config import SOFTMAX_THRESHOLD, threshold_of

# The options that decide a caption. Each row of `--out` stores those that are not None, and a resumed run must match
# them. So a new option needs a default of None, or earlier files would stop resuming.
_SETTINGS = (
    "confidence", "estimator", "reduce", "concepts", "beams", "length_penalty", "max_new_tokens", "threshold",
    "abstain", "itm", "prompt", "model", "revision", "dtype", "resolution", "system",
)  # fmt: skip
_FORMAT = lines.LineFormat(
    "caption",
    first_key="image",
    recognises=lambda row: isinstance(row.get("image"), str) and isinstance(row.get("settings"), dict),
    version=1,
)


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("caption", help="caption a photo, rejecting beams with doubtful objects")
    _captioning.add_search_options(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        help="the confidence that every object in a caption must reach; fit it with `uqkernels tlc threshold` "
        f"(default: {SOFTMAX_THRESHOLD} for softmax, which is only a starting point)",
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


def run(args: argparse.Namespace) -> None:
    images = _captioning.list_images(args.images)
    if len(images) > 1 and args.out is None:
        raise InputError(f"{len(images)} images need --out FILE")
    if args.itm and (args.estimator or args.abstain or args.threshold is not None):
        raise InputError("--itm chooses the beam itself, without --estimator, --threshold or --abstain")
    config = _captioning.read_config(args, threshold=args.threshold, abstain=args.abstain)
    threshold_of(config)
    if len(images) == 1:
        read_image(images[0])  # before the weights are loaded
    if args.out is None:
        with _describing(args, config) as describe, status("Searching"):
            record = describe(images[0])
        (print_json if args.json else _show)(record)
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
            (result,) = tlc.caption(
                captioner.model, captioner.inputs([image]), config,
                tokenizer=captioner.tokenizer, max_new_tokens=args.max_new_tokens,
            )  # fmt: skip
            if not head:
                return _record(path, result, result.rejected)
            scores = head.score(image, [beam.text or "" for beam in result.beams])
            best = scores.index(max(scores))
            chosen = replace(result, caption=result.beams[best], index=best, accepted=True)
            return _record(path, chosen, []) | {"threshold": None, "itm": scores[best]}

        yield describe


def _captioned(out: Path, settings: dict[str, str]) -> tuple[set[str], int]:
    """The images that `out` already has, and the offset at which their rows end. Refuses other settings."""
    done, end = set(), 0
    for row, end in _FORMAT.scan(out) if out.is_file() else ():  # noqa: B007
        stored = row["settings"]
        if changed := [name for name in sorted(stored | settings) if stored.get(name) != settings.get(name)]:
            option = changed[0].replace("_", "-")
            raise InputError(f"{out} holds captions made with another --{option}: name another file")
        done.add(row["image"])
    return done, end


def _record(path: Path, result: "tlc.Reranking", rejected: "list[list[tlc.Span]]") -> dict[str, Any]:
    chosen = result.caption
    return {
        "image": str(path),
        "caption": chosen and chosen.text,
        "confidence": chosen.confidence if chosen and chosen.text else None,
        "index": result.index,
        "accepted": result.accepted,
        "threshold": result.threshold,
        "token_ids": chosen.token_ids if chosen else [],
        "token_confidence": chosen.token_confidence if chosen else [],
        "spans": [asdict(span) for span in chosen.spans] if chosen else [],
        "rejected": [
            {"index": index, "caption": result.beams[index].text, "spans": [asdict(span) for span in spans]}
            for index, spans in enumerate(rejected)
        ],
    }


def _show(record: dict[str, Any]) -> None:
    def listed(spans: list[dict[str, Any]]) -> str:
        return ", ".join(f"{printable(span['text'])} {span['confidence']:.3g}" for span in spans)

    out = console()
    if record["caption"] is None:
        out.print(f"No caption: every beam names a concept below the threshold of {record['threshold']:.3g}.")
    else:
        out.print(printable(record["caption"]), style="bold", soft_wrap=True)
        if "itm" in record:
            verdict = f"preferred by the matching head, at {record['itm']:.3g}"
        elif record["accepted"]:
            verdict = f"the first to pass the threshold of {record['threshold']:.3g}"
        else:
            verdict = f"kept although no beam passes the threshold of {record['threshold']:.3g}"
        out.print(f"\nBeam        {record['index'] + 1}, {verdict}")
        if record["confidence"] is not None:
            out.print(f"Confidence  {record['confidence']:.3g}")
        out.print(f"Concepts    {listed(record['spans']) or 'none named'}")
    if record["rejected"]:
        table = Table("Beam", "Rejected for", "Caption", box=None, pad_edge=False)
        for beam in record["rejected"]:
            table.add_row(str(beam["index"] + 1), listed(beam["spans"]), printable(beam["caption"]))
        out.print()
        out.print(table)
