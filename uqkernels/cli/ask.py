"""`uqkernels ask`: answer a question about photos, and say which of the answer's claims to doubt."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image

from uqkernels.cli import _answer_report, _calibration, _common, _outputs, _terminal, _vauq
from uqkernels.cli._terminal import printable
from uqkernels.errors import InputError
from uqkernels.files.images import COMMON_SUFFIXES, read_pages
from uqkernels.files.writing import write_file
from uqkernels.hf.models.defaults import ANSWER_TOKENS, SHORT_ANSWER_TOKENS
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.claims.claim import Claim
from uqkernels.scoring.config import check_depth
from uqkernels.scoring.fields.shape import Shape, document_resolution

if TYPE_CHECKING:
    from uqkernels.hf.models.loading import LoadedModel
    from uqkernels.hf.models.scaling import FittedPrompt

_HEAT_MAP_FORMATS = ("PNG", "JPEG", "WEBP")
_MARK = "uqkernels"  # in a picture or a page that we wrote, and so may replace


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("ask", help="answer a question about photos, and say which words to doubt")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="one or more photos or documents")
    meaning = "in quotes, after the photos; optional with --fields or --schema"
    # With nargs="?", a question that follows an option would be refused.
    parser.add_argument("question", metavar="QUESTION", help=meaning).required = False
    _common.add_pages_option(parser)
    parser.add_argument("--answer", metavar="TEXT", help="score this answer in place of generating one")
    parser.add_argument(
        "--max-new-tokens",
        type=_common.positive,
        default=_common.Default(ANSWER_TOKENS),
        metavar="N",
        help="the answer's longest length (default: 1024, or room for the fields of --fields and --schema)",
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed for sampling (default: 0)")
    _answer_report.add_second_look_option(parser)
    _common.add_json_option(parser)
    shape = parser.add_argument_group("documents").add_mutually_exclusive_group()
    shape.add_argument("--fields", nargs="+", metavar="NAME", help="answer in JSON with these keys, each with a doubt")
    shape.add_argument("--schema", type=Path, metavar="FILE", help="the same for the JSON Schema in this file")
    pictures = parser.add_argument_group("pictures")
    pictures.add_argument(
        "--html", type=Path, metavar="FILE", help="write the answer, its claims and their heat maps as one page"
    )
    pictures.add_argument(
        "--heatmap", type=Path, metavar="FILE", help="draw where the answer looked, and what VAUQ hid, over the photo"
    )
    pictures.add_argument("--claim", metavar="TEXT", help="aim --heatmap at the claim with these words, or this field")
    _outputs.add_overwrite_option(pictures)
    _vauq.add_vauq_options(parser)
    _calibration.add_option(parser)
    _common.add_model_options(parser)
    _calibration.leave_model_open(parser)
    parser.set_defaults(run=run)


def _names_an_image(argument: str) -> bool:
    return Path(argument).suffix.lower() in COMMON_SUFFIXES and " " not in argument


def _settle_question(args: argparse.Namespace) -> Shape | None:
    """Makes `args.question` what the model is asked, and returns the JSON that its answer must be, if any."""
    if args.fields is None and args.schema is None:
        if args.question is None:
            raise InputError("a question is required after the photos, unless --fields or --schema is given")
        if not args.question.strip():
            raise InputError("the question is empty")
        if _names_an_image(args.question):
            raise InputError(f"the question is missing: the last argument, {args.question}, names an image")
        return None
    shape = Shape.of(args.fields) if args.schema is None else Shape.load(args.schema)
    if swallowed := next(filter(_names_an_image, shape.names), None):
        raise InputError(f"{swallowed} is not a field's name: put the photos before --fields")
    if args.question is not None and (_names_an_image(args.question) or os.path.isfile(args.question)):
        args.images, args.question = [*args.images, args.question], None
    args.question = shape.question(args.question)
    if isinstance(args.max_new_tokens, _common.Default):
        args.max_new_tokens = max(SHORT_ANSWER_TOKENS, shape.max_new_tokens)
    return shape


def _is_heat_map(path: Path) -> bool:
    with contextlib.suppress(Exception), Image.open(path, formats=_HEAT_MAP_FORMATS) as image:
        return image.getexif().get(ExifTags.Base.Software) == _MARK
    return False


def _save_heat_map(picture: Image.Image, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _MARK
    picture.save(file := io.BytesIO(), Image.registered_extensions()[path.suffix.lower()], exif=exif)
    write_file(path, file.getvalue())


def _check(args: argparse.Namespace) -> None:
    """Refuse whatever can be refused before the model is loaded."""
    if not 0 <= args.temperature < float("inf"):
        raise InputError(f"--temperature must be 0 or more, not {args.temperature}")
    inputs = [*args.images, args.schema, args.calibration]
    if args.heatmap is not None:
        if Image.registered_extensions().get(args.heatmap.suffix.lower()) not in _HEAT_MAP_FORMATS:
            raise InputError(f"the heat map's name, {args.heatmap}, must end in .png, .jpg or .webp")
        _outputs.check(args, args.heatmap, "the heat map", _is_heat_map, inputs)
    elif args.claim is not None:
        raise InputError("--claim says what --heatmap draws, so give --heatmap FILE too")
    if args.html is not None:
        _outputs.check(args, args.html, "the page", _outputs.starts_with_mark(f'content="{_MARK}"'.encode()), inputs)
        if args.html.suffix.lower() in COMMON_SUFFIXES:
            raise InputError(f"the page's name, {args.html}, is that of an image: give it one that ends in .html")
    if args.layers is not None:
        config = _common.load_config(args)
        check_depth(args.layers, config.get_text_config(decoder=True).num_hidden_layers)


def _prompt(args: argparse.Namespace, loaded: LoadedModel, images: list[Image.Image]) -> FittedPrompt:
    from uqkernels.hf.models.chat import Turn
    from uqkernels.hf.models.scaling import encode_for_answer

    return encode_for_answer(loaded, [Turn("user", [*images, args.question])], args.max_new_tokens)


def _answer(
    args: argparse.Namespace, loaded: LoadedModel, inputs: Any, shape: Shape | None, calibration: Calibration | None
) -> tuple[Answer, dict[str, float]]:
    """The scored answer, and the seconds that each phase took."""
    import torch

    from uqkernels.api import generating as api
    from uqkernels.scoring.fields.constraint import generate_options

    config, start = _vauq.vauq_config(args), time.perf_counter()
    scoring: dict[str, Any] = {"calibration": calibration, "processor": loaded.processor, "claims": True}
    if args.answer is not None:
        (answer,) = api.score(loaded.model, inputs, [loaded.answer_ids(args.question, args.answer)], config, **scoring)
        return api.doubting_missing_fields(answer, shape), {"scoring": time.perf_counter() - start}
    torch.manual_seed(args.seed % 2**64)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    options: dict[str, Any] = {**sampling, "max_new_tokens": int(args.max_new_tokens)}
    if shape is not None:
        options = generate_options(loaded.model, loaded.processor, shape, options)
    score = api.start_scoring(loaded.model, inputs, config, **scoring, generate_kwargs=options)
    generated = time.perf_counter()
    (answer,) = score()
    answer = api.doubting_missing_fields(answer, shape)
    return answer, {"generation": generated - start, "scoring": time.perf_counter() - generated}


def _find_claim(claims: Sequence[Claim], wanted: str) -> Claim:
    """The first claim with this path or name, or else with this text, or else with these words in its text."""
    words = f" {wanted.casefold().strip()} "
    matches = [
        *(claim for claim in claims if claim.name and claim.name == wanted),
        *(claim for claim in claims if words in (f" {claim.name.casefold()} ", f" {claim.text.casefold()} ")),
        *(claim for claim in claims if words in f" {claim.text.casefold()} "),
    ]
    if not matches:
        known = ", ".join(dict.fromkeys(claim.name if claim.kind == "field" else claim.text for claim in claims))
        raise InputError(f"the answer has no claim {wanted!r}; it has {printable(known) or 'none'}")
    return matches[0]


def _print(
    args: argparse.Namespace,
    answer: Answer,
    seconds: dict[str, float],
    calibration: Calibration | None,
    missing: list[str],
) -> None:
    verdict = {} if calibration is None or calibration.threshold is None else {"abstain": calibration.abstains(answer)}
    if args.json:
        found = {"answer": answer.text, **answer.to_json(), **verdict, "seconds": seconds}
        if answer.fields or args.fields or args.schema:
            found["fields"] = {
                path: {"text": own.text, "doubt": own.doubt, "doubtful": own.doubtful}
                for path, own in answer.fields.items()
            }
            found["missing_fields"] = missing
        _common.print_json(found)
        return
    _answer_report.show(answer, seconds)
    if missing:
        _terminal.console().print(f"\nMissing from the answer: {printable(', '.join(missing))}")
    if calibration is not None and verdict.get("abstain"):
        _terminal.console().print(
            f"\nHold this answer back: its risk is above the threshold, {calibration.threshold:.1%}."
        )


def _draw(args: argparse.Namespace, loaded: LoadedModel, images: list[Image.Image], answer: Answer) -> None:
    from uqkernels.api import heatmap
    from uqkernels.api.showing import view_of

    if args.html is not None:
        view_of(loaded, images, answer, args.question).save(args.html)
    if args.claim is not None:
        _save_heat_map(heatmap.draw_claim(loaded, images, _find_claim(answer.claims or [], args.claim)), args.heatmap)
    elif args.heatmap is not None:
        _save_heat_map(heatmap.draw_answer(loaded, images, answer), args.heatmap)
    written = [f"{name}: {path}" for name, path in (("Page", args.html), ("Heat map", args.heatmap)) if path]
    if written and not args.json:
        _terminal.console().print("", *map(printable, written), sep="\n", soft_wrap=True)


def run(args: argparse.Namespace) -> None:
    _vauq.vauq_config(args)
    shape = _settle_question(args)
    images = [page for path in args.images for page in read_pages(path, pages=args.pages)]
    calibration = _calibration.adopt(args)
    _check(args)
    if calibration is not None:
        for name in ("layers", "mask_ratio", "alpha", "replay"):
            setattr(args, name, calibration.adopt(name, getattr(args, name)))
        args.question += f"\n{args.instruction}" if args.instruction else ""
    loaded = _common.load_model(args)
    if shape is not None and args.resolution is None and calibration is None:  # a calibration has its own resolution
        loaded = replace(loaded, resolution=document_resolution(loaded.processor))
    from uqkernels.scoring import second_look

    if args.second_look:
        second_look.require_second_look(loaded, calibration)
    with _common.status("Answering"):
        prompt = _prompt(args, loaded if args.answer is None else loaded.for_answer(args.answer), images)
        loaded = prompt.loaded
        answer, seconds = _answer(args, loaded, prompt.inputs, shape, calibration)
        if args.second_look:
            start, answer = time.perf_counter(), second_look.look_again(loaded, images, answer)
            seconds["scoring"] += time.perf_counter() - start
    if prompt.note is not None:
        _terminal.console(stderr=True).print(f"Note: {prompt.note}.", soft_wrap=True)
    # First, so that a picture that cannot be drawn does not lose the answer.
    _print(args, answer, seconds, calibration, [] if shape is None else shape.missing(answer.fields))
    _draw(args, loaded, images, answer)
