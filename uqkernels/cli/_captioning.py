"""What the captioning commands share: the captioner, TLC's options, and lists of images."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from uqkernels import tlc
from uqkernels.cli._common import (
    Default,
    add_json_option,
    add_model_options,
    add_pages_option,
    model_arguments,
    positive,
    status,
)
from uqkernels.errors import InputError, InputWarning
from uqkernels.files import require_file
from uqkernels.files.images import COMMON_SUFFIXES
from uqkernels.hf.models.defaults import CAPTION_INSTRUCTION
from uqkernels.tlc import Concepts, TLCConfig
from uqkernels.tlc.config import CONFIDENCES, MAX_NEW_TOKENS, REDUCTIONS

if TYPE_CHECKING:
    from uqkernels.hf.models.captioner import Captioner


def add_captioner_options(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        help=f"a chat model's instruction (default: {CAPTION_INSTRUCTION!r}), Florence-2's task, or BLIP's first words",
    )
    parser.add_argument(
        "--features", type=Path, metavar="FOLDER", help="keep the vision tower's output here, for later runs"
    )
    add_model_options(parser)


def add_confidence_options(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--confidence",
        choices=CONFIDENCES,
        help="doubt tests every object against the image; the others come from a token's logits, as in TLC-A "
        "(default: softmax)",
    )
    choice.add_argument(
        "--estimator",
        type=Path,
        metavar="FILE",
        help="get each token's confidence from an estimator that `uqkernels tlc train` wrote: TLC-L",
    )
    parser.add_argument(
        "--reduce", choices=REDUCTIONS, help="how to combine a word's tokens (default: min for TLC-A, mean for TLC-L)"
    )


def add_concepts_option(parser: Any, *names: str) -> None:
    parser.add_argument(
        *names,
        dest="concepts",
        type=Path,
        metavar="FILE",
        help="the objects to look for: one on each line, with its synonyms (default: COCO's 80 names, no synonyms)",
    )


def add_search_options(parser: argparse.ArgumentParser, length_note: str = "") -> None:
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="a photo or a document, or a folder of them"
    )
    add_pages_option(parser)
    add_confidence_options(parser)
    add_concepts_option(parser, "--concepts", "--synonyms")
    parser.add_argument(
        "--no-noun-filter",
        action="store_true",
        default=None,
        help='count a concept even where it is no noun, as "orange" is in "an orange cat"',
    )
    parser.add_argument(
        "--beams", type=positive, default=TLCConfig.beams, help="captions to search for (default: %(default)s)"
    )
    parser.add_argument(
        "--length-penalty",
        type=float,
        default=TLCConfig.length_penalty,
        help="as in transformers' beam search (default: %(default)s)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        default=Default(MAX_NEW_TOKENS),
        help=f"a caption's longest length (default: {MAX_NEW_TOKENS}{length_note})",
    )


def refuse_options(args: argparse.Namespace, names: Sequence[str], mode: str) -> None:
    """Refuse the options that would have no effect in `mode`."""
    if given := next((name for name in names if getattr(args, name)), None):
        raise InputError(f"--{given.replace('_', '-').replace('-args', '-arg')} does not apply to {mode}")


def read_concepts(args: argparse.Namespace) -> Concepts:
    return Concepts.coco() if args.concepts is None else Concepts.load(require_file(args.concepts))


def read_config(args: argparse.Namespace, **fields: Any) -> TLCConfig:
    if "beams" in args:
        fields |= {"concepts": read_concepts(args), "beams": args.beams, "length_penalty": args.length_penalty}
        fields["nouns_only"] = not args.no_noun_filter
    if args.confidence == "doubt":
        refuse_options(args, ("reduce",), "--confidence doubt, which scores whole objects")
    confidence = args.confidence or "softmax"
    if args.estimator is not None:
        require_file(args.estimator, "estimator")
        confidence = tlc.Estimator.load(args.estimator)
    return TLCConfig(confidence=confidence, span_reduce=args.reduce, **fields)


@contextlib.contextmanager
def open_captioner(args: argparse.Namespace, estimator: "tlc.Estimator | None" = None) -> Iterator["Captioner"]:
    """Load the captioner, with its store of vision features. The default prompt is the estimator's, if there is one."""
    from uqkernels.hf.models.captioner import Captioner
    from uqkernels.hf.models.features import FeatureStore

    prompt = args.prompt or (estimator.captioner.get("prompt") if estimator else None)
    with status(f"Loading {args.model}"):
        captioner = Captioner.load(prompt=prompt, **model_arguments(args))
    if estimator is not None:
        estimator.check_captioner(captioner.model)
        estimator.to(captioner.model.device)
    with contextlib.ExitStack() as stack:
        if args.features is not None or FeatureStore.supports(captioner.model):
            stack.enter_context(FeatureStore(args.features).attach(captioner.model))
        yield captioner


def list_images(paths: Sequence[Path]) -> list[Path]:
    """The files that are named, and the images in the folders that are. A warning counts whatever else those hold."""
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    readable.update(COMMON_SUFFIXES)
    images = []
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no image at {path}")
        if not path.is_dir():
            images.append(path)
            continue
        visible = sorted(entry for entry in path.iterdir() if entry.name[0] != ".")
        inside = [entry for entry in visible if entry.suffix.lower() in readable and not entry.is_dir()]
        if not inside:
            raise InputError(f"there is no image in {path}")
        if skipped := sorted(set(visible) - set(inside)):
            message = f"skipping {len(skipped)} entries of {path} that are not image files, such as {skipped[0].name}"
            warnings.warn(message, InputWarning, stacklevel=2)
        images += inside
    return images
