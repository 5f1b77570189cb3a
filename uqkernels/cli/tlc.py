"""`uqkernels tlc train` and `uqkernels tlc threshold`."""

import argparse
import math
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uqkernels import tlc
from uqkernels.cli import _captioning, _outputs
from uqkernels.cli._common import positive, print_json, progress
from uqkernels.cli._terminal import say
from uqkernels.errors import InputError
from uqkernels.evaluation.datasets.caption_data import Annotations
from uqkernels.files.images import read_pages
from uqkernels.tlc.recipe import Recipe

# The fields of `Recipe` that are options, each with its type and help.
_RECIPE = {
    "epochs": (positive, "passes over the images, each drawing one item from every image"),
    "batch_size": (positive, "items in a step"),
    "learning_rate": (float, "Adam's peak learning rate"),
    "layers": (positive, "the estimator's Transformer layers"),
    "heads": (positive, "its attention heads"),
    "width": (positive, "its hidden size"),
    "seed": (int, "the seed for sampling items and for training"),
}


def register(subparsers: Any) -> None:
    group = subparsers.add_parser("tlc", help="train TLC-L, or fit the threshold for `caption`")
    commands = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = commands.add_parser("train", help="train the learned estimator; run it again to resume")
    parser.add_argument("captions", type=Path, metavar="CAPTIONS", help="reference captions in COCO's format")
    parser.add_argument(
        "--images", type=Path, metavar="FOLDER", help="where the images are (default: images/ beside CAPTIONS)"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the estimator, as safetensors")
    _outputs.add_overwrite_option(parser)
    parser.add_argument(
        "--work", type=Path, metavar="FOLDER", help="where to keep features and checkpoints (default: FILE.work)"
    )
    parser.add_argument("--items", type=positive, help="train on a sample of this many caption tokens (default: all)")
    for name, (kind, meaning) in _RECIPE.items():
        default = getattr(Recipe, name)
        shown = "the captioner's" if default is None else default
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=kind, default=default, help=f"{meaning} (default: {shown})"
        )
    _captioning.add_captioner_options(parser)
    parser.set_defaults(run=run_train)

    parser = commands.add_parser("threshold", help="fit the threshold on images that the estimator has not seen")
    _captioning.add_search_options(parser)
    parser.add_argument(
        "--truth", type=Path, required=True, action="append", metavar="FILE",
        help="COCO instances or captions, or a JSON map from an image to its objects; may be repeated",
    )  # fmt: skip
    parser.add_argument(
        "--precision",
        type=float,
        default=0.99,
        help="the share of accepted objects that must really be in the image (default: %(default)s)",
    )
    _captioning.add_captioner_options(parser)
    parser.set_defaults(run=run_threshold)


def run_train(args: argparse.Namespace) -> None:
    recipe = Recipe(**{name: getattr(args, name) for name in _RECIPE})
    examples = Annotations.read([args.captions]).examples(args.images or args.captions.parent / "images")
    _outputs.refuse_inputs(args.out, "--out", [args.captions])
    if args.out.is_file() and args.out.stat().st_size and not args.overwrite:
        tlc.Estimator.load(args.out)  # only an estimator may be replaced
    args.out.parent.mkdir(parents=True, exist_ok=True)
    work = args.work or args.out.with_name(args.out.name + ".work")
    from uqkernels.tlc.items import TrainingItems
    from uqkernels.tlc.training import train

    with _captioning.open_captioner(args) as captioner:
        items = TrainingItems.build(captioner, examples, work, args.items, args.seed, progress)
    estimator, losses = train(items, recipe, captioner.model.device, progress)
    estimator.save(args.out)

    labels = [item.label for own in items.by_image for item in own]
    loss = statistics.fmean(losses[-math.ceil(len(losses) / 20) :])
    if args.json:
        counts = {"images": len(items.by_image), "items": len(labels), "correct": sum(labels)}
        print_json({"out": str(args.out), "work": str(work), **counts, "steps": len(losses), "loss": loss})
        return
    print(f"{len(labels):,} items from {len(items.by_image):,} images, {statistics.fmean(labels):.0%} of them correct")
    print(f"Loss {losses[0]:.3f} at first, {loss:.3f} after {len(losses):,} steps")
    say(f"Saved {args.out}; {work} can be removed")


def _concepts_of(span: "tlc.Span", config: tlc.TLCConfig) -> list[str]:
    """With "doubt" a span may name any object, and the truth is known only for the listed ones."""
    if config.confidence != "doubt":
        return [span.concept]
    return [mention.concept for mention in config.concepts.find(span.text)[-1:]]


def run_threshold(args: argparse.Namespace) -> None:
    if not 0 < args.precision <= 1:
        raise InputError(f"--precision is a fraction above 0 and at most 1, not {args.precision:g}")
    images, annotations = _captioning.list_images(args.images), Annotations.read(args.truth)
    config = _captioning.read_config(args, threshold=-math.inf)
    truths = annotations.truth([annotations.find(file=str(path)) for path in images], config.concepts)
    confidence, correct = [], []
    with _captioning.open_captioner(args, config.estimator) as captioner:
        for path, truth in progress(list(zip(images, truths, strict=True)), "Captioning"):
            results = tlc.caption(
                captioner.model, captioner.inputs(read_pages(path, pages=args.pages)), config,
                tokenizer=captioner.processor, max_new_tokens=args.max_new_tokens,
            )  # fmt: skip
            for span in (span for result in results for span in result.beams[0].spans):
                for concept in _concepts_of(span, config):
                    confidence.append(span.confidence)
                    correct.append(concept in truth)
    fit = tlc.fit_threshold(confidence, correct, args.precision)

    if args.json:
        figures = asdict(fit)
        print_json({"threshold": figures.pop("value"), "target": args.precision, "images": len(images), **figures})
        return
    print(f"The top beams for {len(images)} images name {fit.mentions} objects, of which {fit.correct} are there.")
    if not fit.reached:
        print(f"No threshold reaches a precision of {100 * args.precision:g}% on them. The closest:")
    print(f"--threshold {fit.value!r} keeps {fit.kept}: precision {fit.precision:.1%}, recall {fit.recall:.1%}")
    if fit.correct == fit.mentions:
        print("None was invented, so these images cannot show where the threshold belongs: use more.")
