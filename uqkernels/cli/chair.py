"""`uqkernels chair`: how many of the objects that captions name are not in the image."""

import argparse
from pathlib import Path
from typing import Any

from uqkernels.cli import _captioning
from uqkernels.cli._common import add_json_option, print_json
from uqkernels.errors import InputError
from uqkernels.evaluation.captions import chair
from uqkernels.evaluation.datasets.caption_data import Annotations, read_captions

_LINES = {
    "captions": "Captions           {}",
    "abstained": "Abstained          {}",
    "chair_s": "CHAIRs             {:.1f}%",
    "chair_i": "CHAIRi             {:.1f}%",
    "words_per_caption": "Words a caption    {:.1f}",
    "objects_per_caption": "Objects a caption  {:.2f}",
    "vocabulary": "Vocabulary         {}",
    "novel": "Novel              {:.1f}%",
    "div_2": "Div-2              {:.1f}%",
    "re_4": "Re-4               {:.1f}%",
    "cider": "CIDEr              {:.1f}",
    "bleu_1": "BLEU-1             {:.1f}",
    "bleu_4": "BLEU-4             {:.1f}",
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("chair", help="measure invented objects and diversity in captions")
    parser.add_argument(
        "captions",
        type=Path,
        metavar="CAPTIONS",
        help="JSON Lines, JSON, CSV or Excel, with caption and either image_id or image",
    )
    parser.add_argument(
        "--truth", type=Path, required=True, action="append", metavar="FILE",
        help="COCO instances or captions, or a JSON map from an image to its objects; may be repeated",
    )  # fmt: skip
    _captioning.add_concepts_option(parser, "--synonyms", "--concepts")
    parser.add_argument(
        "--nouns-only",
        action="store_true",
        help="count a word only where it is a noun, as the TLC paper does (default: the published CHAIR rule, "
        'by which "an orange cat" names an orange)',
    )
    parser.add_argument("--references", type=Path, metavar="FILE", help="COCO captions, for CIDEr and BLEU")
    parser.add_argument("--training", type=Path, metavar="FILE", help="COCO captions, for the share of novel ones")
    add_json_option(parser)
    parser.set_defaults(run=run)


def _with_captions(path: Path) -> Annotations:
    annotations = Annotations.read([path])
    if not annotations.references:
        raise InputError(f"{path} holds no captions in COCO's format")
    return annotations


def run(args: argparse.Namespace) -> None:
    concepts, every = _captioning.read_concepts(args), read_captions(args.captions)
    rows = [row for row in every if row.caption is not None]
    if not rows:
        raise InputError(f"every caption in {args.captions} is null or failed")
    captions, annotations = [row.caption or "" for row in rows], Annotations.read(args.truth)
    truths = annotations.truth([annotations.find(row.image_id, row.file) for row in rows], concepts)
    training = None
    if args.training is not None:
        training = [text for own in _with_captions(args.training).references.values() for text in own]
    tallies = [chair.tally(*own, concepts, args.nouns_only) for own in zip(captions, truths, strict=True)]
    report: dict[str, Any] = {
        "captions": len(rows),
        "abstained": len(every) - len(rows),
        **chair.chair(tallies),
        **chair.diversity(captions, training),
        **dict.fromkeys(("cider", "bleu_1", "bleu_2", "bleu_3", "bleu_4")),
    }
    if args.references is not None:
        known = _with_captions(args.references)
        images = [known.find(row.image_id, row.file) for row in rows]
        if bare := next((image for image in images if image not in known.references), None):
            raise InputError(f"{args.references} has no caption for image {bare}")
        references = [known.references[image] for image in images]
        report |= {"cider": chair.cider(captions, references), **chair.bleu(captions, references)}

    if args.json:
        print_json(report)
        return
    for name, line in _LINES.items():
        if report[name] is not None and (report[name] or name != "abstained"):
            print(line.format(report[name]))
