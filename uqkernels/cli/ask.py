"""`uqkernels ask`: answer a question about photos, and score the answer."""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from rich.table import Table
from rich.text import Text

from uqkernels.cli import _calibration, _common, _vauq
from uqkernels.errors import InputError
from uqkernels.images import read_image
from uqkernels.vauq.calibration import Calibration
from uqkernels.vauq.config import check_depth

if TYPE_CHECKING:
    from uqkernels.hf.models.loading import LoadedModel
    from uqkernels.vauq.answer import Answer
    from uqkernels.vauq.parts import Parts

# A word is doubtful when one of its tokens was as open as a choice among 4.5 equally likely ones.
_DOUBTFUL_NATS = 1.5


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("ask", help="answer a question about photos, and score the answer")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="one or more photos")
    parser.add_argument("question", metavar="QUESTION", help="in quotes, after the photos")
    parser.add_argument("--answer", metavar="TEXT", help="score this answer in place of generating one")
    parser.add_argument(
        "--heatmap", type=Path, metavar="FILE", help="draw where the answer looked, and what VAUQ hid, over the photo"
    )
    parser.add_argument(
        "--max-new-tokens",
        type=_common.positive,
        default=128,
        metavar="N",
        help="the answer's longest length (default: 128)",
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed for sampling (default: 0)")
    _common.add_json_option(parser)
    _vauq.add_vauq_options(parser)
    _calibration.add_option(parser)
    _common.add_model_options(parser)
    _calibration.leave_model_open(parser)
    parser.set_defaults(run=run)


def _check(args: argparse.Namespace) -> None:
    """Refuse whatever can be refused before the model is loaded."""
    if not args.question.strip():
        raise InputError("the question is empty")
    if Path(args.question).suffix.lower() in (".png", ".jpg", ".jpeg", ".webp") and " " not in args.question:
        raise InputError(f"the question is missing: the last argument, {args.question}, names an image")
    if not 0 <= args.temperature < float("inf"):
        raise InputError(f"--temperature must be 0 or more, not {args.temperature}")
    if args.heatmap is not None:
        if Image.registered_extensions().get(args.heatmap.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
            raise InputError(f"the heat map's name, {args.heatmap}, must end in .png, .jpg or .webp")
        if not args.heatmap.parent.is_dir():
            raise InputError(f"there is no folder {args.heatmap.parent} to write the heat map in")
        if args.heatmap.exists() and any(map(args.heatmap.samefile, args.images)):
            raise InputError(f"the heat map would overwrite the image {args.heatmap}")
    if args.layers is not None:
        config = _common.load_config(args)
        check_depth(args.layers, config.get_text_config(decoder=True).num_hidden_layers)


def _answer(
    args: argparse.Namespace, loaded: LoadedModel, inputs: Any, calibration: Calibration | None
) -> tuple[Answer, dict[str, float]]:
    """The scored answer, and the seconds that each phase took."""
    import torch

    from uqkernels.vauq import api

    config, start = _vauq.vauq_config(args), time.perf_counter()
    if args.answer is not None:
        ids = loaded.answer_ids(args.question, args.answer)
        (answer,) = api.score(loaded.model, inputs, [ids], config, calibration=calibration)
        return answer, {"scoring": time.perf_counter() - start}
    torch.manual_seed(args.seed % 2**64)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    with api.observe(loaded.model, config, calibration=calibration) as observation:
        output = loaded.model.generate(**inputs, max_new_tokens=args.max_new_tokens, **sampling).cpu()
    generated = time.perf_counter()
    (answer,) = observation.answers(output)
    return answer, {"generation": generated - start, "scoring": time.perf_counter() - generated}


def _marked(answer: Answer, parts: Parts) -> tuple[Text, int]:
    """The answer with its doubtful words in brackets, and their count. Unlike colour, brackets survive a pipe."""
    text, at, count = Text(), len(parts.text) - len(parts.text.lstrip()), 0
    printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", parts.text)
    for word in parts.words():
        if max(answer.token_entropy[index] for index in word.tokens) >= _DOUBTFUL_NATS:
            text.append(printable[at : word.start]).append(f"[{word.text}]", style="bold yellow")
            at, count = word.stop, count + 1
    return text.append(printable[at:].rstrip()), count


def _show(answer: Answer, parts: Parts, seconds: dict[str, float]) -> None:
    console = _common.console()
    text, doubtful = _marked(answer, parts)
    console.print(text, soft_wrap=True)
    if doubtful:
        console.print(
            f"Words in [brackets] are doubtful: a token's entropy is {_DOUBTFUL_NATS} nats or more.", style="dim"
        )
    if answer.truncated:
        console.print(f"The answer was cut off after {len(answer.token_ids)} tokens: raise --max-new-tokens.")
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        table.add_column(justify=justify)
    hidden = f"rise in entropy with {len(answer.core)} of {len(answer.image_attention)} image tokens hidden"
    table.add_row("VAUQ", f"{answer.vauq:.3f}", "higher means more likely wrong", style="bold")
    table.add_row("  entropy", f"{answer.entropy:.3f}", "nats per token")
    table.add_row("  image information", f"{answer.image_information:.3f}", hidden)
    if answer.risk is not None:
        table.add_row("Risk", f"{answer.risk:.1%}", "the probability that the answer is wrong", style="bold")
    how = f"{answer.config.replay} replay, alpha {answer.config.alpha:g}"
    if "generation" in seconds:
        table.add_row("Generation", f"{seconds['generation']:.2f} s", f"{len(answer.token_ids)} tokens")
        how = f"{seconds['scoring'] / seconds['generation']:.0%} of generation; {how}"
    else:
        how = f"reading the image included; {how}"
    table.add_row("Scoring", f"{seconds['scoring']:.2f} s", how)
    console.print()
    console.print(table)


def run(args: argparse.Namespace) -> None:
    _vauq.vauq_config(args)
    images = [read_image(path) for path in args.images]
    calibration = _calibration.adopt(args)
    _check(args)
    if calibration is not None:
        for name in ("layers", "mask_ratio", "alpha", "replay"):
            setattr(args, name, calibration.adopt(name, getattr(args, name)))
        args.question += f"\n{args.instruction}" if args.instruction else ""
    loaded = _common.load_model(args)
    from uqkernels.vauq import heatmap
    from uqkernels.vauq.parts import Parts

    with _common.status("Answering"):
        answer, seconds = _answer(args, loaded, loaded.prompts([images], [args.question]), calibration)
    parts = Parts(answer, loaded.tokenizer)
    if args.heatmap is not None:
        heatmap.draw_answer(loaded, images, answer).save(args.heatmap)
    verdict = {} if calibration is None or calibration.threshold is None else {"abstain": calibration.abstains(answer)}
    if args.json:
        _common.print_json({"answer": parts.text.strip(), **answer.to_json(), **verdict, "seconds": seconds})
        return
    _show(answer, parts, seconds)
    if calibration is not None and verdict.get("abstain"):
        _common.console().print(
            f"\nHold this answer back: its risk is above the threshold, {calibration.threshold:.1%}."
        )
    if args.heatmap is not None:
        _common.console().print(f"\nHeat map: {args.heatmap}", soft_wrap=True)
