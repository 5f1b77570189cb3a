"""`uqkernels caption`: a caption, re-ranked by TLC."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.table import Table

from uqkernels import tlc
from uqkernels.cli import _captioning
from uqkernels.cli._captioning import printable
from uqkernels.cli._common import console, print_json, progress, status
from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.caption_data import read_rows
from uqkernels.images import read_image
from uqkernels.tlc.config import SOFTMAX_THRESHOLD, threshold_of


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("caption", help="caption a photo, rejecting beams with doubtful objects")
    _captioning.add_search_options(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        help=f"from `uqkernels tlc threshold` (default, for softmax alone: {SOFTMAX_THRESHOLD}, not fitted)",
    )
    parser.add_argument("--abstain", action="store_true", help="give no caption when no beam passes")
    parser.add_argument("--itm", metavar="MODEL", help="the baseline: take the beam that this matching head prefers")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="add a JSON line for each image not yet in it, for `chair`"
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
    done = _captioned(args.out, _settings(args))
    if len(images) == 1:
        read_image(images[0])  # before the weights are loaded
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

        if args.out is None:
            with status("Searching"):
                record = describe(images[0])
            (print_json if args.json else _show)(record)
            return
        todo = [path for path in dict.fromkeys(images) if str(path) not in done]
        with args.out.open("a", encoding="utf-8") as file:
            for path in progress(todo, "Captioning"):
                print(json.dumps(describe(path) | {"settings": _settings(args)}), file=file, flush=True)
    if args.json:
        print_json({"out": str(args.out), "added": len(todo)})
    else:
        print(f"Added {len(todo)} captions to {args.out}, which held {len(done)}")


def _settings(args: argparse.Namespace) -> dict[str, str]:
    """The options that decide a caption."""
    other = ("images", "out", "json", "features", "device", "run")
    return {name: str(value) for name, value in vars(args).items() if name not in other and value is not None}


def _captioned(out: Path | None, settings: dict[str, str]) -> set[str]:
    if out is None or not out.exists() or not out.stat().st_size:
        return set()
    rows = read_rows(out)
    if not all("settings" in row for row in rows) or not out.read_bytes().endswith(b"\n"):
        raise InputError(f"{out} is not as `uqkernels caption` left it: name another file")
    for row in rows:
        if changed := sorted(row.get("settings", dict).items() ^ settings.items()):
            option = changed[0][0].replace("_", "-")
            raise InputError(f"{out} holds captions made with another --{option}: name another file")
    return {row.text("image") for row in rows}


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
